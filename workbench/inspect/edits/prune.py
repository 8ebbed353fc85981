"""The edit that hides most of a picture's tokens from some layer on."""

from collections.abc import Iterable

import numpy as np

from workbench.checks import check_int, check_names, check_number
from workbench.engine.request import Request
from workbench.errors import InputError
from workbench.inspect.edits.interventions import EditContext, Intervention, written_call
from workbench.inspect.edits.targets import EditTarget
from workbench.inspect.selection import select_media
from workbench.inspect.sites import layers_at
from workbench.params import SamplingParams
from workbench.taps import Capture, Knockout, Tap


def prune(
    keep: float = 0.25, layer: int = 2, by: str = "attention", *, media: int | None = None, seed: int = 0
) -> Intervention:
    """From `layer` on, let attention see only the fraction `keep` of each picture's tokens.

    by="attention" keeps those that the prompt's last token attends to most in the layer before. by="random"
    draws them from `seed` and the picture. The others are hidden but still computed, so nothing runs faster.
    """
    keep, layer, seed = check_number("keep", keep), check_int("layer", layer), check_int("seed", seed, 0)
    if not 0 <= keep <= 1:
        raise InputError(f"keep={keep!r}: give the fraction of the tokens that stay, from 0 to 1.")
    check_names("value of `by`:", [by], ("attention", "random"))
    if seed and by != "random":
        raise InputError(f"seed={seed} has no effect with by={by!r}: remove it, or give by='random'.")
    media = None if media is None else check_int("media", media)

    def taps(_: EditTarget, context: EditContext) -> Iterable[Tap]:
        prompt, family = context.prompt, context.family
        index = select_media(prompt, media or 0)
        spans = prompt.spans if media is None else [prompt.spans[index]]
        [first] = layers_at(family, "pattern", layer)
        weights = _last_token_attention(context, max(first - 1, 0)) if by == "attention" else None
        hidden = []
        for span in spans:
            if weights is None:
                ranked = np.random.default_rng([seed, *span.visual.digest]).permutation(span.indices)
            else:
                ranked = span.indices[np.argsort(-weights[span.indices], kind="stable")]
            hidden.append(ranked[max(round(keep * len(ranked)), keep > 0) :])
        if len(keys := np.sort(np.concatenate(hidden))):
            readers = EditTarget().rows(context)[prompt.stretch_across(int(keys[0]))[0] :]
            yield Knockout(layers=frozenset(range(first, family.spec.layers)), tokens=readers, keys=keys)

    call = written_call("prune", keep=keep, layer=layer, by=by, media=media, seed=seed or None)
    return Intervention(call, EditTarget(), taps)


def _last_token_attention(context: EditContext, layer: int) -> np.ndarray:
    """[keys]: the mean over heads, under the earlier edits. A delta net's weights count by their size."""
    capture = Capture(site="pattern", layers=frozenset([layer]), tokens=np.array([len(context.prompt) - 1]))
    request = Request(context.prompt, SamplingParams(), max_tokens=0, taps=(*context.earlier, capture))
    [done] = context.runtime.engine.run([request])
    return done.recordings[capture].values[layer][0].abs().mean(0).numpy()
