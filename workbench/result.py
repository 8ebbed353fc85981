"""What a request returns."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from markupsafe import Markup
from PIL import Image
from torch import Tensor

from workbench.errors import InputError
from workbench.grounding import Box, Point, Reading
from workbench.inspect.attention.decoder import Attention, attention
from workbench.inspect.attention.tower import PointOrBox, patch_attention
from workbench.inspect.compare.verify import verify
from workbench.inspect.compare.verify_report import Verification
from workbench.inspect.edits.rerun import control, follow_up, rerun
from workbench.inspect.edits.scan import Scan, scan
from workbench.inspect.gradients.objective import Objective
from workbench.inspect.gradients.saliency import Saliency, saliency
from workbench.inspect.gradients.tensors import gradients
from workbench.inspect.layout import Layout, backdrops, layout_of
from workbench.inspect.selection import Selection, layer_or_layers, media_of, select_media
from workbench.inspect.selector import TextTokens, Tokens
from workbench.inspect.tensors.activations import activations
from workbench.inspect.tensors.capture import captured
from workbench.inspect.tensors.confidence import Confidence, confidence
from workbench.inspect.tensors.experts import ExpertMap, expert_map
from workbench.inspect.tensors.lens import Lens, lens
from workbench.inspect.tensors.score import Scores, score
from workbench.outputs import CompletionOutput, Logprob, logprob_table
from workbench.runtime.answer import TokenOffsets, answer_parts, read_regions, regions_of
from workbench.runtime.conversation import messages_of
from workbench.runtime.run import Run
from workbench.runtime.streaming import Streamer
from workbench.viz import html
from workbench.viz.frames import MarkedFrame, by_frame, draw_frames, draw_regions, frame_of


class Result:
    """An answer, with vLLM's fields and the means to look inside it. With n > 1, shortcuts use the first."""

    finished = True

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def request_id(self) -> str:
        return self._run.id

    @cached_property
    def prompt(self) -> str:
        """The prompt as the model read it, with placeholders expanded."""
        return self._run.runtime.tokenizer.decode(self._run.prompt.token_ids)

    @property
    def prompt_token_ids(self) -> list[int]:
        return list(self._run.prompt.token_ids)

    @cached_property
    def prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        if self._run.params.prompt_logprobs is None:
            return None
        tokenizer = self._run.runtime.tokenizer
        return [None, *(logprob_table(token, tokenizer) for token in self._run.completions[0].scores)]

    @cached_property
    def outputs(self) -> list[CompletionOutput]:
        tokenizer, with_logprobs = self._run.runtime.tokenizer, self._run.params.logprobs is not None
        samples = enumerate(self._run.completions)
        return [CompletionOutput.of(index, done, tokenizer, with_logprobs) for index, done in samples]

    @property
    def num_cached_tokens(self) -> int:
        """How many prompt tokens the prefix cache supplied."""
        return self._run.completions[0].num_cached_tokens

    @property
    def text(self) -> str:
        return self._run.completions[0].text

    @property
    def tokens(self) -> list[str]:
        """The text of each answer token, special ones included."""
        return TokenOffsets(self._run.runtime.tokenizer, self._run.answer_ids).pieces

    @property
    def final_text(self) -> str:
        """What follows `</think>`, or else all of `text`. Empty if the reasoning never ends."""
        return answer_parts(self._run).final or ""

    @property
    def reasoning(self) -> str | None:
        """What comes before `</think>`, or all that was written if it never came. None if there is none."""
        return answer_parts(self._run).reasoning

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation so far, this answer included, as `llm.chat` takes it."""
        return messages_of(self._run)

    @property
    def boxes(self) -> list[Box]:
        """In pixels of the upright original. With several pictures, of the last."""
        self._warn_of_unread()
        return [region for region in self._reading.regions if isinstance(region, Box)]

    @property
    def points(self) -> list[Point]:
        self._warn_of_unread()
        return [region for region in self._reading.regions if isinstance(region, Point)]

    @property
    def box_warning(self) -> str | None:
        """A message if the answer holds coordinates that are in neither `boxes` nor `points`."""
        return self._reading.warning

    @cached_property
    def _reading(self) -> Reading:
        return read_regions(self._run)

    def _warn_of_unread(self) -> None:
        if self.box_warning:
            warnings.warn(self.box_warning, stacklevel=3)

    @property
    def settings(self) -> dict[str, Any]:
        """The model, sampling and media settings that took effect."""
        return self._run.settings

    @property
    def timings(self) -> dict[str, float]:
        """Seconds per stage, and their total. In a batch, a stage's time is shared with the neighbours."""
        stages = {"prepare": self._run.prepare_seconds, **self._run.completions[0].timings}
        return stages | {"total": sum(stages.values())}

    def draw(self, media: int = -1) -> Image.Image:
        """The boxes and points on the original picture, or on the frames of a video that their times name.

        An answer does not say which picture it means. `media` picks one other than the last.
        """
        self._warn_of_unread()
        return self._drawing(media)

    def _drawing(self, media: int = -1) -> Image.Image:
        spans = self._run.prompt.spans
        if not spans:
            raise InputError("The prompt has no picture to draw on.")
        visual = spans[select_media(self._run.prompt, media)].visual
        regions, times = regions_of(self._run, media), visual.timestamps or ()
        if frames := by_frame(regions, times):
            marked = [MarkedFrame(frame_of(visual, i), times[i], own) for i, own in frames.items()]
            return draw_frames(marked, visual.source_size)
        return draw_regions(backdrops(visual)[0], visual.source_size, regions)

    @layer_or_layers
    def attention(
        self,
        token: TextTokens = None,
        layers: Selection = None,
        heads: Selection = None,
        *,
        method: str = "contrast",
        of: str = "answer",
    ) -> Attention:
        """Where the model looked to write a word of the answer, a box, a token, a slice, or all of it.

        `method` is "contrast", "raw", "relative" or "heads": see docs/attention.md. With of="prompt", the
        word or index is the prompt's, and the query is that token's own.
        """
        return attention(self._run, token, layers, heads, method, of)

    @layer_or_layers
    def saliency(
        self,
        token: TextTokens = None,
        layers: Selection = None,
        *,
        method: str | None = None,
        against: str | None = None,
    ) -> Saliency:
        """What a word of the answer, a box, a token, a slice, or all of it depended on in the pictures.

        `method` is "paths", "gradient_activation" or "gradient_attention": see docs/gradients.md. The default
        is the first, or the second if `against` names another answer to tell this one from.
        """
        return saliency(self._run, token, layers, method, against)

    @layer_or_layers
    def patch_attention(
        self,
        where: PointOrBox,
        layers: Selection = None,
        heads: Selection = None,
        *,
        media: int | None = None,
        frame: int = 0,
    ) -> Attention:
        """Where the patch at (x, y), or the patches in a box, looked inside the vision tower."""
        return patch_attention(self._run, where, layers, heads, media_of(where, media), frame)

    @layer_or_layers
    def lens(
        self,
        layer: Selection = None,
        tokens: Tokens = None,
        *,
        of: str | None = None,
        word: str | None = None,
        top: int = 5,
        media: int | None = None,
    ) -> Lens:
        """What the model would say if it ended after a layer: the top words, or the probability of `word`.

        By default it reads the tokens that predicted the answer, and for a single layer the picture too.
        """
        return lens(self._run, layer, tokens, of, word, top, media_of(tokens, media))

    def score(self, answers: str | Iterable[str]) -> Scores:
        """{answer: logprob} for answers exactly as spelt. Its `blank` has the same for a white picture."""
        return score(self._run, answers)

    def confidence(self) -> Confidence:
        """The probability and the runner-up of each answer token, and of each digit of each box."""
        return confidence(self._run)

    def pixels(self, media: int = 0) -> Tensor:
        """What the model saw, before normalising: uint8 [frames or tiles, height, width, 3]."""
        return torch.tensor(self._run.prompt.spans[select_media(self._run.prompt, media)].visual.pixels)

    @property
    def positions(self) -> Tensor:
        """The rotary positions, int64 [3, prompt + answer tokens]: time, row and column."""
        prompt = self._run.prompt
        return torch.tensor(prompt.positions_of(0, len(prompt) + len(self._run.answer_ids)))

    @cached_property
    def layout(self) -> Layout:
        """From pixels to token indices and back."""
        return layout_of(self._run)

    @layer_or_layers
    def activations(
        self,
        site: str,
        layer: Selection = None,
        tokens: Tokens = None,
        *,
        of: str | None = None,
        media: int | None = None,
        spatial: bool = False,
    ) -> Tensor:
        """The tensor at a site: float32 [prompt + answer tokens, ...]. See docs/tensors.md.

        Several layers, or None for all, add a first axis. `spatial` lays one picture out as its grid.
        With of="prompt" or of="answer", `tokens` counts, or finds its word, in that part alone.
        """
        return activations(self._run, site, layer, tokens, of, media_of(tokens, media), spatial)

    def experts(self, layer: int, *, media: int = 0) -> ExpertMap:
        """Which of a layer's experts each cell of a picture was sent to. See docs/experts.md."""
        return expert_map(self._run, layer, media)

    @layer_or_layers
    def gradients(
        self,
        site: str,
        layer: Selection = None,
        tokens: Tokens = None,
        token: TextTokens = None,
        answer: str | None = None,
        against: str | None = None,
        *,
        of: str | None = None,
        media: int | None = None,
        spatial: bool = False,
    ) -> Tensor:
        """d score / d activations: float32, in the shape of `activations`, or of `pixels` at "pixels".

        The score is the summed logprob of the answer, or of `answer`, less that of `against`. `token`
        narrows it to a word or some tokens. See docs/gradients.md.
        """
        objective = Objective.parse(self._run, token, answer, against)
        return gradients(self._run, site, layer, tokens, objective, of, media_of(tokens, media), spatial)

    @property
    def captured(self) -> dict[str, Tensor]:
        """The tensors that `capture=` declared, by name. Streamed ones are read back from their file."""
        return captured(self._run)

    def but(self, *edits: Any, **settings: Any) -> Result:
        """The same request again, under edits or other settings."""
        return Result(rerun(self._run, edits, settings))

    def follow_up(self, prompt: str, media: Any = None, **settings: Any) -> Result:
        """The next turn, with any new `media`. Settings and edits carry over. A constraint does not."""
        return Result(follow_up(self._run, prompt, media, settings))

    @cached_property
    def control(self) -> Result:
        """The same edits, with each region moved elsewhere."""
        return Result(control(self._run))

    def scan(self, *args: Any, **options: Any) -> Scan:
        """Try an edit at each layer or region, and measure its effect."""
        return scan(self._run, *args, **options)

    def verify(self, **options: Any) -> Verification:
        """Run transformers, or ask `server=`, on the same request, and name the first stage that departs."""
        return verify(self._run, **options)

    def __repr__(self) -> str:
        edits = f", edits={list(self._run.query.edits)}" if self._run.query.edits else ""
        return f"Result(text={self.text!r}, finish_reason={self._run.completions[0].finish_reason!r}{edits})"

    def _repr_html_(self) -> str:
        return html.fragment(self._card())

    def _card(self, *figures: Markup) -> Markup:
        run = self._run
        pictures = [backdrops(span.visual)[0] for span in run.prompt.spans[-4:-1]]
        pictures += [self._drawing()] if run.prompt.spans else []
        facts = {
            "Prompt": f"{len(run.prompt):,} tokens",
            "Answer": f"{len(run.answer_ids):,} tokens",
            "Finished": run.completions[0].finish_reason,
            "Time": f"{self.timings['total']:.2f} s",
        }
        facts |= {"Warning": self.box_warning} if self.box_warning else {}
        shown = [*(html.figure(picture, max_side=640) for picture in pictures), *figures]
        title, edits = run.runtime.family.checkpoint.name, [repr(edit) for edit in run.query.edits]
        return html.card(title, run.query.question, self.text, shown, facts, edits, run.given_start)


class Stream(Streamer):
    """Yields an answer's text piece by piece. `close()` stops it early."""

    @cached_property
    def result(self) -> Result:
        """Waits for the end of the answer."""
        return Result(self._finished())
