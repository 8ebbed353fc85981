"""Compare a result with the oracle's reference, and look at an engine's counters."""

from workbench import SamplingParams

STEPS = 8
GREEDY = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, logprobs=20)


def logprob_error(result, reference):
    """The largest difference over the reported tokens, up to the step at which the answers part."""
    output, errors = result.outputs[0], []
    for step, table in enumerate(output.logprobs):
        errors += [abs(entry.logprob - float(reference.logprobs[step, i])) for i, entry in table.items()]
        if output.token_ids[step] != reference.token_ids[step]:
            break
    return max(errors)


def assert_agrees(result, reference, tolerance=1e-3):
    assert result.prompt_token_ids == reference.prompt_token_ids
    assert result.outputs[0].token_ids == reference.token_ids
    assert logprob_error(result, reference) < tolerance


def stats(llm):
    """The counters once the engine has handled everything sent so far."""
    engine = llm._runtime.engine
    return engine.call(lambda _: engine.stats())
