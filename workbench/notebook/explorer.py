"""The attention explorer. Python sends the maps of a page of tokens, and explorer.js draws them on hover."""

import io
import math
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import anywidget
import numpy as np
import torch
import traitlets
from markupsafe import Markup
from PIL import Image
from torch import Tensor

from workbench.checks import check_int, check_names
from workbench.errors import EngineError, InputError
from workbench.grounding.regions import bounds
from workbench.inspect.attention.answer_maps import AnswerMaps, answer_maps
from workbench.inspect.edits.interventions import run_of
from workbench.inspect.edits.region_probe import Outcome, RegionProbe
from workbench.inspect.edits.targets import EditTarget
from workbench.inspect.gradients.saliency import METHODS, Saliency
from workbench.inspect.layout import backdrops
from workbench.inspect.overlay import shrunk, sink_cells, step_names
from workbench.inspect.selection import Selection, select
from workbench.inspect.selector import select_in_text
from workbench.inspect.tensors.confidence import confidence
from workbench.notebook.still import Still
from workbench.result import Result
from workbench.runtime.answer import TokenOffsets
from workbench.viz import heat, html
from workbench.viz.canvas import rgb_copy
from workbench.viz.region import PICKER_SCRIPT

PAGE_TOKENS = 128
HELD_BYTES = 128 * 2**20  # a page's maps, for every layer and head
SENT_BYTES = 2 * 2**20  # a page's maps for one choice of them, at a byte a cell
_PICTURE_SIDE = 900
_OUTCOME_SIDE = 640
_SHEET_SIDE = 2000  # a video's frames together have no more pixels than a square this wide


class Explorer(Still, anywidget.AnyWidget):
    """`token`, `layer`, `head`, `media` and `frame` follow the controls, and can be set. None is all.

    `saliency` is a method of `Result.saliency`, whose map of `token` then takes the place of attention.
    `region` is the box that was dragged on the picture. After `probe`, `edited` and `control` are Results.
    """

    _esm = "".join(
        path.read_text(encoding="utf-8") for path in (PICKER_SCRIPT, Path(__file__).with_name("explorer.js"))
    )
    _css = Path(__file__).with_name("explorer.css").read_text(encoding="utf-8")

    token = traitlets.Int(0).tag(sync=True)
    layer = traitlets.Int(None, allow_none=True).tag(sync=True)
    head = traitlets.Int(None, allow_none=True).tag(sync=True)
    media = traitlets.Int(0).tag(sync=True)
    frame = traitlets.Int(0).tag(sync=True)
    saliency = traitlets.Unicode(None, allow_none=True).tag(sync=True)
    region = traitlets.Any(None).tag(sync=True)
    _page = traitlets.Int(0).tag(sync=True)
    _answer = traitlets.Dict().tag(sync=True)
    _picture = traitlets.Dict().tag(sync=True)
    _maps = traitlets.Dict().tag(sync=True)
    _saliency_map = traitlets.Dict().tag(sync=True)
    _outcomes = traitlets.Dict().tag(sync=True)
    _outcome_pictures: traitlets.List[bytes] = traitlets.List().tag(sync=True)

    def __init__(self, result: Result, token: str | int | None, tokens: Selection) -> None:
        self._result, self._run = result, run_of(result, "What explore() was given")
        run, spec = self._run, self._run.runtime.family.spec
        if not run.prompt.spans:
            raise InputError("The prompt has no picture, so there is no map: use result.confidence().")
        if not run.answer_ids:
            raise InputError("The answer has no tokens, so there is no map: let it run for longer.")
        self._tokens = sorted(set(select("tokens", tokens, len(run.answer_ids))))
        self._choices = confidence(run).tokens
        self._held: tuple[tuple[int, int], AnswerMaps] | None = None
        self._probe: RegionProbe | None = None
        start = self._start(token)
        page = self._page_of(start)
        answer = {
            "model": run.runtime.family.checkpoint.name,
            "prompt": run.query.question,
            "tokens": [vars(self._choices[index]) for index in self._tokens],
            "pageTokens": PAGE_TOKENS,
            "layers": spec.layers,
            "heads": spec.most_heads,
            "media": [f"{span.visual.kind} {index}" for index, span in enumerate(run.prompt.spans)],
            "saliencyMethods": list(METHODS),
            "ramp": heat._COLORS.round().astype(np.uint8).tobytes(),
        }
        maps, picture = self._pack(0, page, None, None), self._backdrop(0)
        super().__init__(token=start, _page=page, _answer=answer, _picture=picture, _maps=maps)
        self.observe(self._refresh, ["layer", "head", "media", "_page"])
        self.observe(self._turn_page, "token")
        self.observe(self._refresh_saliency, ["saliency", "token", "layer", "media"])
        self.observe(self._draw_outcomes, "frame")
        self.on_msg(self._on_button)

    def probe(self, how: str) -> Result:
        """Ask again with `region` painted over ("cover") or hidden from attention ("hide"), and a control."""
        if self.region is None:
            raise InputError("No region is chosen: drag one on the picture, or set region=(x1, y1, x2, y2).")
        self._probe = probe = RegionProbe(self._run, how, self.region, self.media)
        self._draw_outcomes()
        try:
            self._send_outcomes(running=True)
            with closing(probe.answer()) as changes:
                for _ in changes:
                    self._send_outcomes(running=True)
        finally:
            self._draw_outcomes()
            self._send_outcomes(running=False)
        return Result(probe.edited.run)

    @property
    def edited(self) -> Result | None:
        return _result_of(self._probe.edited if self._probe else None)

    @property
    def control(self) -> Result | None:
        return _result_of(self._probe.control if self._probe else None)

    def __repr__(self) -> str:
        return f"Explorer({self._result.text!r})"

    def close(self) -> None:
        self._held = self._probe = None
        super().close()

    @traitlets.validate("layer", "head", "media", "frame", "token", "_page")
    def _check(self, proposal: Any) -> int | None:
        name, value, run = proposal["trait"].name, proposal["value"], self._run
        if name == "token":
            return self._start(value)
        counts = {
            "layer": run.runtime.family.spec.layers,
            "head": run.runtime.family.spec.most_heads,
            "media": len(run.prompt.spans),
            "frame": run.prompt.spans[self.media].visual.views[0].frames,
            "_page": math.ceil(len(self._tokens) / PAGE_TOKENS),
        }
        count = counts[name]
        return None if value is None else check_int(name, value, -count, count - 1) % count

    @traitlets.validate("saliency")
    def _check_saliency(self, proposal: Any) -> str | None:
        check_names("saliency method", [] if proposal["value"] is None else [proposal["value"]], METHODS)
        return proposal["value"]

    @traitlets.validate("region")
    def _check_region(self, proposal: Any) -> tuple[float, ...] | None:
        if (given := proposal["value"]) is None:
            return None
        target = EditTarget.read(bounds(given), None, None, self.media)
        target.visual(self._run.prompt)
        return target.box

    def _on_button(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        """The message names its region, since a change of the attribute may still be on its way."""
        try:
            self.media, self.region = message["media"], message["region"]
            self.probe(message["how"])
        except (InputError, EngineError) as error:
            self._outcomes = self._outcomes | {"error": str(error)}
        except KeyboardInterrupt:
            pass  # the outcomes say that they were stopped
        finally:
            self.send("finished")

    def _send_outcomes(self, running: bool) -> None:
        probe = self._probe
        assert probe is not None
        self._outcomes = {
            "media": probe.media,
            "region": probe.edited.box,
            "running": running,
            "noControl": probe.no_control,
            "cards": [{"title": o.title, "text": o.text, "facts": probe.facts(o)} for o in probe.outcomes],
        }

    def _draw_outcomes(self, _: Any = None) -> None:
        if (probe := self._probe) is not None:
            self._outcome_pictures = [_jpeg(self._outcome_picture(outcome)) for outcome in probe.outcomes]

    def _outcome_picture(self, outcome: Outcome) -> Image.Image:
        step = self.frame if outcome.media == self.media else 0
        backdrop = backdrops(outcome.run.prompt.spans[outcome.media].visual)[step]
        return outcome.draw(shrunk(backdrop, _OUTCOME_SIDE), step)

    def _start(self, token: str | int | None) -> int:
        """By default the first token that is a word or a number, rather than markup."""
        if token is None:
            plain = (index for index in self._tokens if self._choices[index].text.strip()[:1].isalnum())
            return next(plain, self._tokens[0])
        index = select_in_text(TokenOffsets(self._run.runtime.tokenizer, self._run.answer_ids), token)[0]
        if index not in self._tokens:
            raise InputError(f"token={token!r} is token {index}, which tokens= leaves out: widen that.")
        return index

    def _page_of(self, token: int) -> int:
        return self._tokens.index(token) // PAGE_TOKENS

    def _turn_page(self, _: Any) -> None:
        self._page = self._page_of(self.token)

    def _refresh(self, change: Any) -> None:
        try:
            maps = self._pack(self.media, self._page, self.layer, self.head)
        except (InputError, EngineError) as error:
            # An exception in a callback would reach only the log.
            maps = {"view": [self.media, self._page, self.layer, self.head], "error": str(error)}
        with self.hold_sync():
            self._maps = maps
            if change["name"] == "media":
                self.frame, self.region, self._picture = 0, None, self._backdrop(self.media)

    def _refresh_saliency(self, _: Any) -> None:
        """Each token needs a backward pass of its own, so only the token that was clicked gets a map."""
        if self.saliency is None:
            return
        view = {"view": [self.media, self.token, self.layer, self.saliency]}
        try:
            made = self._saliency()
        except (InputError, EngineError) as error:
            self._saliency_map = view | {"error": str(error)}
            return
        grid = made.grids[self.media]
        levels = _levels(grid[None], from_lowest=True)
        self._saliency_map = view | {
            "grid": list(grid.shape[-2:]),
            "levels": levels,
            "legend": METHODS[made.method],
        }

    def _saliency(self) -> Saliency:
        return self._result.saliency(self.token, self.layer, method=self.saliency)

    def _pack(self, media: int, page: int, layer: int | None, head: int | None) -> dict[str, Any]:
        """With every layer and head, the map is the default method's. With fewer, it is their raw mean."""
        maps = self._page_maps(media, page)
        part = slice(None), _axis(layer), _axis(head)
        raw = layer is not None or head is not None
        grids = maps.heads[part].mean((1, 2)) if raw else maps.contrast
        grids = grids.reshape(len(grids), -1, *grids.shape[-2:])
        cells = cache(lambda sinks: sink_cells(self._run, media, grids.shape[1:], sinks))
        covered, crossed = zip(*(cells(tuple(sinks)) for sinks in maps.sinks))
        if raw:  # as in a drawn map, where sinks would drown the other cells
            grids = torch.where(torch.from_numpy(np.stack(covered)), grids.amin((1, 2, 3), True), grids)
        family = self._run.runtime.family
        # The zeros that pad a layer with fewer heads are left out of the mean.
        counts = [outline.sites["pattern"][0] for outline in family.layer_outlines()]
        real = np.arange(family.spec.most_heads) < np.array(counts)[:, None]
        return {
            "view": [media, page, layer, head],
            "grid": list(grids.shape[-2:]),
            "fullGrid": list(self._run.prompt.spans[media].visual.grid_shape[-2:]),
            "levels": _levels(grids, from_lowest=True),
            "crosses": [np.argwhere(mask).tolist() for mask in crossed],  # time step, row and column
            "headLevels": _levels(maps.image_share, from_lowest=False),
            "shares": (maps.image_share[part].sum((1, 2)) / max(1, int(real[part[1:]].sum()))).tolist(),
        }

    def _page_maps(self, media: int, page: int) -> AnswerMaps:
        if self._held is None or self._held[0] != (media, page):
            self._held, spec = None, self._run.runtime.family.spec
            tokens = self._tokens[page * PAGE_TOKENS :][:PAGE_TOKENS]
            budget = min(HELD_BYTES, SENT_BYTES * 4 * spec.layers * spec.most_heads)
            self._held = (media, page), answer_maps(self._run, tokens, media, budget)
        return self._held[1]

    def _backdrop(self, media: int) -> dict[str, Any]:
        visual = self._run.prompt.spans[media].visual
        pictures = backdrops(visual)
        side = min(_PICTURE_SIDE, int(_SHEET_SIDE / math.sqrt(len(pictures))))
        boxes = [list(box.xyxy) for box in self._result.boxes if box.media == media]
        return {
            "media": media,
            "frames": [_jpeg(shrunk(picture, side)) for picture in pictures],
            "names": step_names(visual),
            "size": list(visual.source_size),
            "extent": list(visual.extent),
            "boxes": boxes,
        }

    def _still(self) -> str:
        choices = [self._choices[index] for index in self._tokens]
        text = html.shaded_text((c.text, 1 - c.probability, f"{c.probability:.2f}") for c in choices)
        note = "The stronger the shade, the less sure the model was. Run the cell to hover over the tokens."
        try:
            raw = self.layer is not None or self.head is not None
            method = "raw" if raw else "contrast"
            looked = (
                self._saliency()
                if self.saliency
                else self._result.attention(self.token, self.layer, self.head, method=method)
            )
        except EngineError as error:
            return html.fragment(text, str(error))
        figure = html.figure(looked.draw(), repr(looked), max_side=640)
        return html.fragment(Markup("<h2>{}</h2>").format(self._run.query.question), text, figure, note)


def _result_of(outcome: Outcome | None) -> Result | None:
    return Result(outcome.run) if outcome is not None and outcome.run.completions else None


def _jpeg(picture: Image.Image) -> bytes:
    rgb_copy(picture).save(file := io.BytesIO(), "JPEG", quality=88)
    return file.getvalue()


def _axis(index: int | None) -> slice:
    return slice(None) if index is None else slice(index, index + 1)


def _levels(values: Tensor, from_lowest: bool) -> bytes:
    """uint8 [tokens, ...], with each token on a scale of its own."""
    rows = values.flatten(1)
    if from_lowest:
        rows = rows - rows.amin(1, keepdim=True)
    return (255 * rows / rows.amax(1, keepdim=True).clamp_min(1e-30)).round().byte().numpy().tobytes()
