"""Open a video file with PyAV, and list its frames from the packets rather than the header."""

import contextlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.media.sources import formats, limits
from workbench.media.sources.files import MediaFile

NO_TIME = np.iinfo(np.int64).min
# Lengths in headers are rounded, and may count sound that outlasts the picture.
_LENGTH_SLACK_SECONDS = 0.5


@dataclass(frozen=True, eq=False)
class Packets:
    """A video stream's packets in stored order, and what its header says."""

    pts: np.ndarray
    key: np.ndarray
    shown: np.ndarray
    """False where an edit list hides the frame."""
    tick: float
    """Seconds per unit of pts."""
    last_duration: float
    stated_rate: float | None
    pixel_aspect: float
    """A stored pixel's width over its height."""
    damage: str | None

    @property
    def timed(self) -> bool:
        """Whether each shown frame has a time of its own."""
        shown = self.pts[self.shown]
        return 0 < len(shown) == len(np.unique(shown)) and NO_TIME not in shown


@contextlib.contextmanager
def open_stream(file: MediaFile) -> Iterator[Any]:
    """The file's video stream. FFmpeg's errors inside the block become InputErrors."""
    kind, demuxer = formats.identify(file.name, file.head())
    if kind == "image":
        raise InputError(f"{file.name} is a picture, not a video. Pass it as a picture.")
    try:
        import av
    except ImportError:
        raise InputError(f"{file.name} is a video file. Run `pip install av` to read it.") from None
    # With a file object, a named demuxer and no protocols, FFmpeg can open nothing else.
    options = {"protocol_whitelist": "none", "max_pixels": str(min(int(limits.PIXELS.value), 2**31 - 1))}
    try:
        with (
            file.open() as stream,
            av.open(stream, "r", format=demuxer, options=options, metadata_errors="ignore") as container,
        ):
            # A thumbnail may not be marked as one, and FFmpeg ranks it best if it is the default track.
            cover = av.stream.Disposition.attached_pic
            ranked = container.streams.best("video"), *container.streams.video
            tracks = (s for s in ranked if s is not None and not s.disposition & cover)
            video: Any = min(tracks, key=lambda track: track.frames == 1, default=None)
            if video is None:
                raise InputError(f"{file.name} has no video stream; it may be sound only. Give a video.")
            if video.codec_context is None:
                raise InputError(f"{file.name} uses a codec that PyAV lacks. Re-encode it as H.264.")
            if video.width and video.height:
                limits.check_pixels(file.name, (video.width, video.height))
            yield video
    except (av.FFmpegError, OSError) as error:
        raise InputError(
            f"{file.name} cannot be read as video ({error.strerror}). "
            "It is damaged or cut short: copy or download it again."
        ) from error


def packets_of(stream: Any) -> Iterator[Any]:
    """The stream's packets, without the empty ones that would flush a decoder."""
    # PyAV raises IndexError after the last packet if another stream appeared part way through.
    with contextlib.suppress(IndexError):
        yield from (packet for packet in stream.container.demux(stream) if packet.size)


def scan(file: MediaFile) -> Packets:
    """Read every packet's header, decoding nothing."""
    pts, key, shown = array("q"), bytearray(), bytearray()
    most = limits.SOURCE_FRAMES.value
    damage, latest, last_ticks = None, NO_TIME, 0
    with open_stream(file) as stream:
        import av

        try:
            for packet in packets_of(stream):
                if len(pts) >= most:
                    raise limits.SOURCE_FRAMES.refusal(f"{file.name} has too many frames", "Cut it shorter")
                pts.append(NO_TIME if packet.pts is None else packet.pts)
                key.append(packet.is_keyframe)
                shown.append(not packet.is_discard)
                if packet.is_corrupt:
                    damage = "part of its data is missing"
                if pts[-1] >= latest:
                    latest, last_ticks = pts[-1], packet.duration or 0
        except av.FFmpegError as error:
            damage = f"reading stopped early: {error.strerror}"
        tick = float(stream.time_base)
        if latest != NO_TIME:
            found = (latest + last_ticks - (stream.start_time or 0)) * tick
            promised = _stated_seconds(stream)
            if promised - found > _LENGTH_SLACK_SECONDS and stream.frames != len(pts):
                damage = f"it ends after {found:.1f} of {promised:.1f} s"
        rate = stream.average_rate or stream.guessed_rate
        if stream.container.format.name in ("h264", "hevc"):
            # With no container, FFmpeg reports 25 frames a second whatever the stream itself says.
            rate = stream.codec_context.framerate or rate
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
    return Packets(
        np.array(pts, np.int64),
        np.array(key, bool),
        np.array(shown, bool),
        tick,
        last_ticks * tick,
        float(rate) if rate else None,
        pixel_aspect,
        damage,
    )


def _stated_seconds(stream: Any) -> float:
    """The length that the header promises, or 0."""
    container = stream.container
    if container.format.name == "avi":
        return float(stream.frames * stream.time_base)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    # Matroska states when a track ends: in a tag, or for the whole file.
    end = container.duration / 1e6 if container.duration and len(container.streams) == 1 else 0.0
    with contextlib.suppress(KeyError, ValueError):
        hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
        end = 3600 * hours + 60 * minutes + seconds
    return end - float((stream.start_time or 0) * stream.time_base)
