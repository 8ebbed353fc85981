"""The logit lens: the residual stream after a layer, read through the final norm and the output head."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from markupsafe import Markup
from PIL import Image
from torch import Tensor

from workbench.checks import check_int
from workbench.engine.runner import Runner
from workbench.errors import InputError
from workbench.inspect.layout import backdrops, to_grid, token_map, tokens_shown
from workbench.inspect.overlay import draw_maps, extent_on, plot_map, shrunk, step_names
from workbench.inspect.selection import Selection, is_several, select, select_media
from workbench.inspect.selector import Tokens
from workbench.inspect.sites import check_fits
from workbench.inspect.tensors.activations import find_rows, read
from workbench.models.tokenizer import Tokenizer
from workbench.runtime.run import Run
from workbench.viz import contact_sheet, html
from workbench.viz.words import draw_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Logits are made this many rows at a time. Other requests run in between.
_ROWS_AT_ONCE = 128
_COLUMNS_SHOWN = 32


@dataclass(frozen=True, eq=False, repr=False)
class Lens:
    """What each token's stream would predict as the next token, if the model ended after each layer."""

    layers: list[int]
    tokens: list[int]  # indices into prompt + answer
    top_ids: Tensor  # int64 [layers, tokens, top]
    top_logprobs: Tensor  # float32 [layers, tokens, top]
    logprobs: Tensor  # [layers, tokens]: of `word`; with no word, of the token that did come next, or NaN
    word: str | None
    _run: Run
    _media: int | None  # the picture whose tokens are all among `tokens`

    @cached_property
    def words(self) -> list[list[str]]:
        """The top word, by layer and token."""
        decode = self._run.runtime.tokenizer.decode
        return [[decode([token]) for token in layer] for layer in self.top_ids[..., 0].tolist()]

    @property
    def grid(self) -> Tensor:
        """[layers, *the picture's grid]: the probability of `word`, or else of each cell's top word."""
        media, columns = self._picture()
        visual, values = self._run.prompt.spans[media].visual, self._shown()[:, columns].numpy()
        if (carried := token_map(self._run.runtime, visual)) is not None:
            cover = to_grid(visual, np.ones_like(values[0]), carried)
            return torch.from_numpy(to_grid(visual, values, carried) / np.maximum(cover, 1e-20))
        order = tokens_shown(visual)
        return torch.from_numpy(values[:, order] * (order >= 0))

    def draw(self) -> Image.Image:
        """For each layer, a heat map of `word`, or else each cell's top word written on the picture."""
        media, columns = self._picture()
        visual, grid = self._run.prompt.spans[media].visual, self.grid.numpy()
        if self.word is None and token_map(self._run.runtime, visual) is not None:
            raise InputError(
                "This model's picture tokens are not patches, so no word has a cell: give word=."
            )
        sheet, captions = [], []
        for index, layer in enumerate(self.layers):
            if self.word is not None:
                drawn = draw_maps(self._run, {media: grid[index]})
                sheet.append(drawn if len(self.layers) == 1 else shrunk(drawn, 800))
                captions.append(f"layer {layer}, peak {grid[index].max():.2g}")
                continue
            shape = (-1, *grid.shape[-2:])
            words = np.append(np.array(self.words[index], object)[columns], "")[tokens_shown(visual)].reshape(
                shape
            )
            for picture, cells, sure in zip(backdrops(visual), words, grid[index].reshape(shape)):
                sheet.append(draw_words(picture, cells, sure, extent_on(picture, visual)))
            captions += step_names(visual, f"layer {layer}")
        return sheet[0] if len(sheet) == 1 else contact_sheet(sheet, captions)

    def plot(self, ax: Axes | None = None, *, layer: int | None = None, frame: int = 0) -> Figure:
        """A matplotlib table of layers by tokens, or for one layer of a whole picture its map."""
        from workbench.viz.scale_plots import table_plot

        label = f"Probability of {'the top word' if self.word is None else repr(self.word)}"
        if layer is not None or frame or (len(self.layers) == 1 and self._media is not None):
            count = self._run.runtime.family.spec.layers
            chosen = self.layers if layer is None else select("layer", layer, count)
            if len(chosen) > 1 or chosen[0] not in self.layers:
                raise InputError(f"A map shows one layer: give layer= as one of {self.layers}.")
            grids = {self._picture()[0]: self.grid[self.layers.index(chosen[0])].numpy()}
            return plot_map(self._run, grids, None, frame, label, ax)
        words = None if self.word is not None else [[repr(w)[1:-1] for w in row] for row in self.words]
        columns, shown = self._next_tokens(range(len(self.tokens))), self._shown().numpy()
        return table_plot(shown, self.layers, columns, "Next token", label, ax, signed=False, words=words)

    def __repr__(self) -> str:
        layers = f"layer {self.layers[0]}" if len(self.layers) == 1 else f"{len(self.layers)} layers"
        what = "top words" if self.word is None else f"the probability of {self.word!r}"
        return f"Logit lens at {layers}, over {len(self.tokens):,} tokens: {what}"

    def _repr_html_(self) -> str:
        parts: list[str] = []
        columns = list(range(len(self.tokens)))
        if self._media is not None:
            visual = self._run.prompt.spans[self._media].visual
            resampled = token_map(self._run.runtime, visual) is not None
            if self.word is not None or not resampled:
                note = "; carried to the patches through the resampler's own attention" * resampled
                peak = f"; the peak is {self.grid.max():.2g}" * (self.word is not None)
                parts.append(html.figure(self.draw(), f"{self!r}{peak}{note}", max_side=1600))
            columns = sorted(set(columns) - set(self._picture()[1].tolist())) or ([] if parts else columns)
        if columns:
            parts.append(self._table(columns[:_COLUMNS_SHOWN]))
        if len(columns) > _COLUMNS_SHOWN:
            parts.append(
                f"The first {_COLUMNS_SHOWN} of {len(columns):,} tokens. Choose others with tokens=."
            )
        return html.fragment(*parts)

    def _table(self, columns: list[int]) -> Markup:
        """Each column is headed by the token that came next."""
        header, rows = self._next_tokens(columns), []
        for layer, words, shown in zip(self.layers, self.words, self._shown()[:, columns].tolist()):
            texts = [
                repr(words[c])[1:-1] if self.word is None else f"{p:.2f}" for c, p in zip(columns, shown)
            ]
            rows.append([layer, *(html.shaded_text([(t, p, f"{p:.3f}")]) for t, p in zip(texts, shown))])
        return html.table(["Layer", *header], rows, dense=True)

    def _next_tokens(self, columns: Iterable[int]) -> list[str]:
        ids, decode = (*self._run.prompt.token_ids, *self._run.answer_ids), self._run.runtime.tokenizer.decode
        return [repr(decode(ids[self.tokens[c] + 1 : self.tokens[c] + 2]))[1:-1] for c in columns]

    def _shown(self) -> Tensor:
        return (self.top_logprobs[..., 0] if self.word is None else self.logprobs).exp()

    def _picture(self) -> tuple[int, np.ndarray]:
        """The picture's index, and the column of each of its tokens."""
        if self._media is None:
            raise InputError("This lens does not cover a whole picture: give tokens='picture'.")
        column = {token: index for index, token in enumerate(self.tokens)}
        return self._media, np.array(
            [column[t] for t in self._run.prompt.spans[self._media].indices.tolist()]
        )


def lens(
    run: Run, layer: Selection, tokens: Tokens, of: str | None, word: str | None, top: int, media: int
) -> Lens:
    spec, spans, ids = run.runtime.family.spec, run.prompt.spans, (*run.prompt.token_ids, *run.answer_ids)
    layers, top = select("layer", layer, spec.layers), check_int("top", top, 1, spec.vocab_size)
    word_ids = None if word is None else _spellings(run.runtime.tokenizer, word)
    media = select_media(run.prompt, media) if spans or media else 0
    picture = spans[media].indices.tolist() if spans else []
    if tokens is None and of is None:
        tokens = [*([] if is_several(layer) else picture), *range(len(run.prompt) - 1, len(ids) - 1)]
    chosen = find_rows(run, "resid_post", tokens, of, media).tolist()
    check_fits(
        "The lens", 12 * len(layers) * len(chosen) * top, "lower top, or choose fewer layers or tokens"
    )
    streams = read(run, "resid_post", layers, np.array(chosen)).flatten(0, 1)
    following = torch.tensor([*ids[1:], 0])[chosen].repeat(len(layers))[:, None]
    targets = following if word_ids is None else torch.tensor(word_ids).expand(len(streams), -1)
    pieces = [
        run.runtime.engine.call(partial(_decode, rows, wanted, top))
        for rows, wanted in zip(streams.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE))
    ]
    top_logprobs, top_ids, logprobs = (torch.cat(p).unflatten(0, (len(layers), -1)) for p in zip(*pieces))
    if word is None:
        logprobs[:, torch.tensor(chosen) == len(ids) - 1] = torch.nan
    whole = bool(picture) and set(picture) <= set(chosen)
    return Lens(layers, chosen, top_ids, top_logprobs, logprobs, word, run, media if whole else None)


def _decode(rows: Tensor, targets: Tensor, top: int, runner: Runner) -> tuple[Tensor, Tensor, Tensor]:
    """The top logprobs and ids of each row, and the logprob of its targets together."""
    hidden = runner.model.final_norm(rows.to(runner.device, runner.dtype), runner.ops)
    logprobs = runner.model.logits(hidden, runner.ops).log_softmax(-1)
    values, ids = logprobs.topk(top)
    return values.cpu(), ids.cpu(), logprobs.gather(1, targets.to(runner.device)).logsumexp(1).cpu()


def _spellings(tokenizer: Tokenizer, word: str) -> list[int]:
    """The tokens that spell the word alone, with or without a space or a capital; else its first token."""
    if not isinstance(word, str) or not word.strip():
        raise InputError(f"word={word!r}: give one word, as in 'cat'.")
    bare = word.strip()
    forms = [
        tokenizer.encode_text(space + form)
        for form in (bare, bare.lower(), bare.capitalize())
        for space in ("", " ")
    ]
    return sorted({ids[0] for ids in forms if len(ids) == 1}) or tokenizer.encode_text(word)[:1]
