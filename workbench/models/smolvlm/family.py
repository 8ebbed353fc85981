"""SmolVLM2's video input. Its weights and pictures are Idefics3's."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from workbench.media import MediaOptions, Video
from workbench.media.sources.files import MediaFile
from workbench.media.video.clips import Clip, read_frames
from workbench.media.video.reading import resolve_video, sample_source, with_clip
from workbench.media.video.sampling import subsample_frames
from workbench.models.family import Expansion
from workbench.models.idefics3 import tiles
from workbench.models.idefics3.family import FENCE, OVERVIEW, PAD, Idefics3
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.smolvlm.numbers import in_words
from workbench.models.template import Part, Turn
from workbench.prompt import Kind, View, Visual

# The model was trained on exactly these words.
_INTRO = "You are provided the following series of {} frames from a {} [H:MM:SS] video.\n"
_STAMP = "\nFrame from {:02}:{:02}:"
_OUTRO = "\n\n"
_INTRO_TOKENS = 100  # at most, even at one token for each character


class SmolVLM2(Idefics3):
    raw_placeholders: ClassVar[Mapping[Kind, str]] = {"image": PAD, "video": "<video>"}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        video = (
            checkpoint.read_json("processor_config.json").get("video_processor")
            or checkpoint.read_json("video_preprocessor_config.json")
            or checkpoint.image_config
        )
        sampling = video.get("video_sampling") or {}
        self._fps = sampling.get("fps") or video.get("fps") or 1
        self._max_frames = sampling.get("max_frames") or video.get("num_frames") or 64
        self._video_edge = (video.get("size") or sampling["video_size"])["longest_edge"]

    def encode_chat(self, turns: Sequence[Turn], **variables: Any) -> list[int]:
        """The template sees a video as text, which is how it begins and ends."""

        def as_markup(part: Part) -> Part:
            return Part("markup", PAD) if part.kind == "video" else part

        return super().encode_chat([Turn(t.role, tuple(map(as_markup, t.parts))) for t in turns], **variables)

    def encode_raw(self, markup: str) -> list[int]:
        """The vocabulary has no token for a video."""
        return super().encode_raw(markup.replace(self.raw_placeholders["video"], PAD))

    def fit_video(self, source: Any, options: MediaOptions, max_tokens: int, presized: bool) -> Visual:
        source, tile = resolve_video(source), self._tile
        per_frame = len(self.tokenizer.encode(_STAMP.format(0, 0) + self._frame))
        fitting = max((max_tokens - _INTRO_TOKENS) // per_frame, 1)

        def resize(frame: np.ndarray, _: tuple[int, int]) -> np.ndarray:
            return tiles.whole_picture(Image.fromarray(frame), self._video_edge, tile)[0]

        def fit(clip: Clip) -> Visual:
            timeline = clip.timeline
            span = MediaOptions(video_start=options.video_start, video_end=options.video_end)
            within = subsample_frames(clip.name, timeline, span)
            seconds = len(within.indices) / within.fps
            if isinstance(source, MediaFile):
                indices = self._choose_frames(clip, within.indices, seconds, options, fitting)
            else:
                indices = sample_source(source, clip, options).indices
            # A container's rounded times could tip a frame into the second before.
            exact = isinstance(source, MediaFile) and timeline.has_constant_rate
            times = np.array(indices) / timeline.rate if exact else timeline.times[indices]
            size = source.source_size if isinstance(source, Video) else clip.size
            fps = len(indices) / seconds
            settings = {
                "fps": fps,
                "nframes": len(indices),
                "duration": seconds,
                "resampler": tiles.resampler(),
            }
            settings |= span.given() | ({"backend": options.backend} if options.backend else {})
            view = View(len(indices), self._cells, self._cells, (0, 0, *size))
            pixels = read_frames(clip, indices, (tile, tile), resize)
            return Visual("video", pixels, (view,), size, settings, None, tuple(times.tolist()), fps)

        return with_clip(source, options, fit, presized=presized and not isinstance(source, MediaFile))

    def expand(self, visual: Visual) -> Expansion:
        if visual.timestamps is None:
            return super().expand(visual)
        first, *later = (_STAMP.format(*divmod(int(time), 60)) for time in visual.timestamps)
        length = timedelta(seconds=int(visual.settings["duration"]))
        token_ids = self.tokenizer.encode(self._frame + "".join(stamp + self._frame for stamp in later))
        offsets = np.flatnonzero(np.array(token_ids) == self.tokenizer.special_ids[PAD])
        return Expansion(
            token_ids, offsets, lead=_INTRO.format(in_words(len(visual.pixels)), length) + first, trail=_OUTRO
        )

    @property
    def _frame(self) -> str:
        return f"{FENCE}{OVERVIEW}{PAD * self._cells**2}{FENCE}"

    def _choose_frames(
        self, clip: Clip, within: list[int], seconds: float, options: MediaOptions, fitting: int
    ) -> list[int]:
        """As transformers' processor chooses them. Only the default count shrinks to fit the context."""
        fps, timeline = options.fps or self._fps, clip.timeline
        most = options.nframes or options.max_frames or self._max_frames
        count = options.nframes or max(min(round(fps * seconds), most), options.min_frames or 1)
        if not options.given().keys() & {"fps", "nframes", "min_frames", "max_frames"}:
            count = min(count, fitting)
        first, last = within[0], within[-1]
        if seconds - 2 > most * fps:  # a long video loses its first and last second
            first, last = first + int(timeline.rate), min(last, first + int(len(within) - timeline.rate))
        if timeline.has_constant_rate:
            return np.unique(np.linspace(first, last, count, dtype=int)).tolist()
        moments = np.linspace(timeline.times[first], timeline.times[last], count)
        return np.unique(np.searchsorted(timeline.times, moments, "right") - 1).tolist()
