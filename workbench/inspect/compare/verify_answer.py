"""Check the logits, and that the reference would have let each token of the answer be chosen."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from workbench.engine.constraint import ConstraintState
from workbench.engine.job import bad_word_ids
from workbench.inspect.compare.layer_reader import LayerReader, stage_name
from workbench.inspect.compare.verify_layers import MARGIN, StageComparator
from workbench.inspect.compare.verify_report import Stage
from workbench.runtime.run import Run


def check_answer(
    run: Run,
    norm: nn.Module,
    project: nn.Module,
    ours: Tensor,
    theirs: Tensor,
    comparator: StageComparator,
    budget: int,
) -> list[Stage]:
    """`ours` and `theirs` are what `run_decoder` returns. `norm` and `project` end the reference."""
    tokens, tokenizer = run.completions[0].tokens, run.runtime.tokenizer
    head = nn.Sequential(norm, project)
    # Judging holds about eight tensors of this size.
    at_once = max(1, budget // (8 * 4 * run.runtime.family.spec.vocab_size))
    constraint = ConstraintState(run.constraint) if run.constraint else None
    gaps, slacks = [], []
    mismatches: list[tuple[str, bool]] = []  # with whether rounding explains it
    for start in range(0, len(tokens), at_once):
        steps = np.arange(start, min(start + at_once, len(tokens)))
        replayed = LayerReader(run, "logits", steps + len(run.prompt) - 1, budget).read()
        logits = project(theirs[steps])
        comparator.compare(stage_name("logits"), replayed, logits, head, head, ours[steps])
        # The answer came from decode steps, which round apart from the replay as it does from the reference.
        noise = torch.maximum((replayed - logits).abs().amax(-1), comparator.unit / 2 * logits.abs().amax(-1))
        for step, row, slack in zip(steps.tolist(), logits, (2 * MARGIN * noise).tolist()):
            token = tokens[step]
            gaps.append(abs(token.logprob - float(row.log_softmax(-1)[token.token_id])))
            slacks.append(slack)
            if constraint is not None:
                row = row.masked_fill(torch.from_numpy(constraint.forbidden()), -math.inf)
                constraint.advance(token.token_id)
            if not _could_be_chosen(run, step, row, 0):
                best = tokenizer.decode([int(_penalised(run, step, row).argmax())])
                own = tokenizer.decode([token.token_id])
                said = f"token {step} is {own!r}, and transformers prefers {best!r}"
                mismatches.append((said, _could_be_chosen(run, step, row, slack)))

    worst = int(np.argmax(np.array(gaps) - np.array(slacks)))
    where = "" if gaps[worst] <= slacks[worst] else f"at token {worst}, as it was generated"
    # After a fault in a layer, the slack holds that fault too, and would excuse anything.
    sound = all(stage.ok for stage in comparator.stages.values())
    refused = [said for said, tie in mismatches if not (tie and sound)]
    detail = refused[0] if refused else f"a tie within rounding: {mismatches[0][0]}" if mismatches else ""
    logprobs = [Stage("logprobs", gaps[worst], slacks[worst], detail=where)] if sound else []
    return [*logprobs, Stage("answer", len(refused), 0, detail=detail)]


def _penalised(run: Run, step: int, logits: Tensor) -> Tensor:
    """transformers' repetition penalty. It has none for frequency and presence, which follow vLLM's rule."""
    from transformers import RepetitionPenaltyLogitsProcessor

    params, said, scores = run.params, run.answer_ids[:step], logits.clone()
    for token, bias in (params.logit_bias or {}).items():
        scores[token] += bias
    for *start, last in bad_word_ids(tuple(params.bad_words or ()), run.runtime.tokenizer):
        if said[max(0, step - len(start)) :] == start:
            scores[last] = -math.inf
    if step < params.min_tokens:
        scores[list(run.requests()[0].stop_token_ids)] = -math.inf
    if params.repetition_penalty != 1:
        history = torch.tensor([[*run.prompt.token_ids, *said]])
        scores = RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(history, scores[None])[0]
    counts = torch.bincount(torch.tensor(said, dtype=torch.int64), minlength=len(scores))
    return scores - counts * params.frequency_penalty - (counts > 0) * params.presence_penalty


def _could_be_chosen(run: Run, step: int, logits: Tensor, slack: float) -> bool:
    """Whether our token could be chosen, if its logit were higher by `slack`."""
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    params, token, raised = run.params, run.completions[0].tokens[step].token_id, logits.clone()
    raised[token] += slack
    scores = _penalised(run, step, raised)[None]
    if params.temperature == 0:
        return bool(scores[0, token] == scores.max())
    scores = (scores - scores.max()) / params.temperature
    if params.min_p:
        scores = MinPLogitsWarper(params.min_p)(None, scores)
    if params.top_k > 0:
        scores = TopKLogitsWarper(params.top_k)(None, scores)
    if params.top_p < 1:
        scores = TopPLogitsWarper(params.top_p)(None, scores)
    return bool(scores[0, token] > -math.inf)
