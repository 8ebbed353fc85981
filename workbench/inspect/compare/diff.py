"""Why two results differ: settings, the first token, boxes, and the distance layer by layer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from workbench.errors import InputError
from workbench.grounding import Box, iou
from workbench.inspect.compare.layer_reader import (
    LayerReader,
    first_difference,
    memory_budget,
    rounding_unit,
    row_error,
    stage_name,
)
from workbench.inspect.edits.interventions import Answered, run_of
from workbench.inspect.layout import backdrops
from workbench.inspect.sites import rows_in_tower
from workbench.runtime.answer import TokenOffsets, regions_of
from workbench.runtime.query import Chat
from workbench.runtime.run import Run
from workbench.viz import draw_boxes, html
from workbench.viz.series import draw_errors

# The logits of this many of the last shared steps are compared.
_LOGIT_STEPS = 64

BoxPair = tuple[Box | None, Box | None, float]


class Difference:
    """Two results side by side. `margin`, `layers` and `first_layer` replay both, so need them open."""

    def __init__(self, a: Run, b: Run) -> None:
        self._runs = a, b

    @cached_property
    def settings(self) -> dict[str, tuple[Any, Any]]:
        """Each setting or input that differs, with its two values."""
        a, b = map(_described, self._runs)
        if a["edits"] == b["edits"]:  # two lambdas read alike
            a["hooks"], b["hooks"] = ([e.function for e in r.query.edits if e.function] for r in self._runs)
        return {name: (a.get(name), b.get(name)) for name in a | b if a.get(name) != b.get(name)}

    @cached_property
    def first_token(self) -> int | None:
        """The index at which the answers first differ, or None if they are the same."""
        a, b = self._runs
        if self._same_vocabulary:
            return first_difference(a.answer_ids, b.answer_ids)
        return first_difference(*([*map(r.runtime.tokenizer.token_bytes, r.answer_ids)] for r in (a, b)))

    @cached_property
    def margin(self) -> tuple[float, float] | None:
        """At `first_token`, how much log-probability each run gives its own token over the other's.

        Near 0 is a tie. Below 0, a penalty or sampling overruled the model. None if one has no token there.
        """
        index, (a, b) = self.first_token, self._runs
        if index is None or not self._same_vocabulary or index >= min(len(a.answer_ids), len(b.answer_ids)):
            return None

        def advantage(run: Run, other: Run) -> float:
            request = run.replay(answer=other.answer_ids[: index + 1], score_from=len(run.prompt) + index)
            [done] = run.runtime.engine.run([request])
            return run.completions[0].tokens[index].logprob - done.scores[0].logprob

        return advantage(a, b), advantage(b, a)

    @cached_property
    def boxes(self) -> list[BoxPair]:
        """(a's box, b's box, IoU): equal labels are paired first, then by overlap. A lone box has None."""
        a, b = ([box for box in regions_of(run) if isinstance(box, Box)] for run in self._runs)
        overlaps = {(i, j): iou(x, y) for i, x in enumerate(a) for j, y in enumerate(b)}
        partners: dict[int, int] = {}
        ranks = {(i, j): (a[i].label == b[j].label, overlap) for (i, j), overlap in overlaps.items()}
        for i, j in sorted(ranks, key=ranks.__getitem__, reverse=True):
            if any(ranks[i, j]) and i not in partners and j not in partners.values():
                partners[i] = j
        pairs: list[BoxPair] = [
            (box, b[partners[i]], overlaps[i, partners[i]]) if i in partners else (box, None, 0.0)
            for i, box in enumerate(a)
        ]
        return pairs + [(None, box, 0.0) for j, box in enumerate(b) if j not in partners.values()]

    @cached_property
    def layers(self) -> dict[str, float]:
        """By stage, in order: the worst token's relative distance, over the answer that both share.

        Empty if the two models differ in shape.
        """
        a, b = self._runs
        shapes = [(f.spec.layers, f.spec.width, f.tower_spec) for f in (a.runtime.family, b.runtime.family)]
        if not self._same_vocabulary or shapes[0] != shapes[1]:
            return {}
        errors: dict[str, float] = {}
        for first, second in self._readers():
            for layer in range(first.depth):
                name = stage_name(first.site, layer)
                errors[name] = max(errors.get(name, 0), row_error(second.read(layer), first.read(layer)))
        return errors

    @property
    def first_layer(self) -> str | None:
        """The first stage where the distance passes four times all before it, plus rounding."""
        unit, before = max(map(rounding_unit, self._runs)), 0.0
        for name, error in self.layers.items():
            if error > 4 * (before + unit):
                return name
            before = max(before, error)
        return None

    def draw(self) -> Image.Image:
        """Both answers' boxes on the first's picture. Without boxes, the distance layer by layer."""
        if not self.boxes:
            return self._plot()
        visual = next(run.prompt.spans[-1].visual for run in self._runs if run.prompt.spans)
        # The colour follows the label, so a label says only whose box it is. The table has the rest.
        ours = [replace(a, label="a") for a, _, _ in self.boxes if a]
        theirs = [
            replace(b, label=f"b, IoU {overlap:.2f}" if len(self.boxes) == 1 else "b")
            for _, b, overlap in self.boxes
            if b
        ]
        return draw_boxes(backdrops(visual)[0].resize(visual.source_size), ours + theirs)

    def __repr__(self) -> str:
        settings = [f"  {name}: {a!r} against {b!r}" for name, (a, b) in self.settings.items()]
        boxes = ["  box {}: {} against {}, IoU {}".format(*row) for row in self._box_rows()]
        return "\n".join([self._summary(), *settings, *boxes])

    def _repr_html_(self) -> str:
        rows = [["answer", *(run.completions[0].text for run in self._runs)]]
        rows += [[name, str(a), str(b)] for name, (a, b) in self.settings.items()]
        parts = [self._summary(), html.table(["", "a", "b"], rows)]
        if self.boxes:
            parts += [html.figure(self.draw()), html.table(["Box", "a", "b", "IoU"], self._box_rows())]
        if self._open and self.layers:
            jump = self.first_layer
            caption = f"The distance first jumps at: {jump}." if jump else "No layer jumps past rounding."
            parts.append(html.figure(self._plot(), caption))
        return html.fragment(*parts)

    @property
    def _open(self) -> bool:
        return not any(run.runtime.engine.closed for run in self._runs)

    @property
    def _same_vocabulary(self) -> bool:
        """Whether an id means the same to both models."""
        a, b = (run.runtime for run in self._runs)
        if a.family.spec.vocab_size != b.family.spec.vocab_size:
            return False
        used = {token for run in self._runs for token in run.answer_ids}
        return all(a.tokenizer.token_bytes(token) == b.tokenizer.token_bytes(token) for token in used)

    def _readers(self) -> Iterator[tuple[LayerReader, LayerReader]]:
        """Pictures are compared if they have one size. Prompts of two lengths are aligned at their ends."""
        (a, b), budget = self._runs, memory_budget() // 2
        shared = a.answer_ids[: -1 if self.first_token is None else self.first_token]

        def pair(site: str, rows: Sequence[np.ndarray], media: int = 0) -> tuple[LayerReader, LayerReader]:
            first, second = (LayerReader(r, site, n, budget, media, shared) for r, n in zip((a, b), rows))
            return first, second

        for media, (one, other) in enumerate(zip(a.prompt.spans, b.prompt.spans)):
            if len({(v.pixels.shape, v.num_tokens) for v in (one.visual, other.visual)}) == 1:
                offered = a.runtime.family.tower_sites & b.runtime.family.tower_sites
                for site in sorted(offered - {"vision.pattern"}):
                    yield pair(
                        site, [np.arange(rows_in_tower(a.runtime.family, site, one.visual))] * 2, media
                    )
        ends = [len(run.prompt) + len(shared) for run in (a, b)]
        count = ends[0] if ends[0] == ends[1] else len(shared) + 1
        for site, last in (
            ("embed", count),
            ("resid_post", count),
            ("logits", min(len(shared) + 1, _LOGIT_STEPS)),
        ):
            yield pair(site, [np.arange(end - last, end) for end in ends])

    def _plot(self) -> Image.Image:
        if not self.layers:
            raise InputError("The answers have no boxes and the models differ in shape: see settings.")
        return draw_errors(
            list(self.layers), {"b against a": list(self.layers.values())}, (), self.first_layer
        )

    def _summary(self) -> str:
        if (index := self.first_token) is None:
            return "The answers are the same."
        remaining = (TokenOffsets(run.runtime.tokenizer, run.answer_ids).pieces[index:] for run in self._runs)
        a, b = (repr(pieces[0]) if pieces else "the end" for pieces in remaining)
        summary = f"The answers part at token {index}: {a} against {b}."
        if self._open and self.margin:
            summary += " Each puts its own ahead by {:.3g} and {:.3g} in log-probability.".format(
                *self.margin
            )
        return summary

    def _box_rows(self) -> list[list[str]]:
        def corners(box: Box | None) -> str:
            return "none" if box is None else "({:.1f}, {:.1f}, {:.1f}, {:.1f})".format(*box.xyxy)

        return [
            [
                " / ".join(dict.fromkeys(box.label for box in (a, b) if box)),
                corners(a),
                corners(b),
                f"{overlap:.3f}",
            ]
            for a, b, overlap in self.boxes
        ]


def diff(a: Answered, b: Answered) -> Difference:
    """Compare two results, which may come from different models, dtypes or kernels."""
    return Difference(run_of(a, "The first argument"), run_of(b, "The second argument"))


def _described(run: Run) -> dict[str, Any]:
    """The settings on one level, with what else an answer depends on."""
    found, spans = dict(run.settings), run.prompt.spans
    for index, (media, span) in enumerate(zip(found.pop("media"), spans)):
        media = media | {"pixels": f"sha256 {span.visual.digest.hex()[:12]}"}
        found |= {f"media[{index}].{name}" if index else name: value for name, value in media.items()}
    query = run.query
    found["max_tokens"] = query.params.max_tokens  # the default follows the prompt's length
    if isinstance(query.body, Chat):
        turns = [(turn.role, "".join(part.text for part in turn.parts)) for turn in query.body.turns]
        found["other turns"] = [turn for turn in turns if turn != ("user", query.question)]
        found |= query.body.variables
    prompt = query.question or run.runtime.tokenizer.decode(run.prompt.token_ids)
    return found | {"prompt": prompt, "edits": [repr(edit) for edit in query.edits]}
