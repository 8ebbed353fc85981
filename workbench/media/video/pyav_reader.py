"""Decode chosen frames with PyAV.

The quick way trusts the packets' times and decodes only what the chosen frames depend on. A file
whose packets do not match its frames is decoded from end to end instead.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from workbench.cautions import caution
from workbench.errors import InputError
from workbench.media.sources import limits
from workbench.media.sources.files import MediaFile
from workbench.media.video.clips import Clip, Frames, is_distorted, to_rgb
from workbench.media.video.container import NO_TIME, Packets, open_stream, packets_of
from workbench.media.video.sampling import Timeline

_FALLBACK_RATE = 25.0
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}
# WebM stores transparency beside the frames, where FFmpeg's own VP8 and VP9 decoders do not look.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class PacketMismatch(Exception):
    """The frames that came out are not those that the packets promised."""

    def __init__(self, damage: str | None = None) -> None:
        self.damage = damage


def indexed_clip(file: MediaFile, packets: Packets) -> Clip:
    """The clip as its packets describe it. This, and reading its frames, may raise PacketMismatch."""
    if packets.damage or not packets.timed:
        raise PacketMismatch
    shown = np.flatnonzero(packets.shown)
    positions = shown[np.argsort(packets.pts[shown])]
    with closing(_decode_at(file, packets, positions[:1])) as decoded:
        converter = _FrameConverter(file.name, next(decoded), packets.pixel_aspect)

    def frames(indices: Sequence[int]) -> Frames:
        with closing(_decode_at(file, packets, positions[list(indices)])) as decoded:
            yield from map(converter.pixels, decoded)

    times = (packets.pts[positions] - packets.pts[positions[0]]) * packets.tick
    timeline = Timeline.measured(times, packets.last_duration, packets.stated_rate)
    return Clip(file.name, converter.size, timeline, frames)


def decoded_clip(file: MediaFile, packets: Packets, damage: str | None) -> Clip:
    """The clip as found by decoding all of it."""
    converter, found = None, []
    faults = [fault for fault in (packets.damage, damage) if fault]
    for frame in _decode_all(file, faults):
        converter = converter or _FrameConverter(file.name, frame, packets.pixel_aspect)
        found.append(NO_TIME if frame.pts is None else frame.pts)
    if converter is None:
        raise InputError(f"{file.name} has no frame that can be decoded. Copy it again, or re-encode it.")
    if faults:
        caution(f"{file.name} is damaged ({faults[0]}). Using the {len(found)} frames that could be decoded.")
    pixels = converter.pixels

    def frames(indices: Sequence[int]) -> Frames:
        wanted = set(indices)
        with closing(_decode_all(file, [])) as decoded:
            for index, frame in zip(range(indices[-1] + 1), decoded):
                if index in wanted:
                    yield pixels(frame)

    return Clip(file.name, converter.size, _repaired_timeline(np.array(found), packets), frames)


def _repaired_timeline(pts: np.ndarray, packets: Packets) -> Timeline:
    """Times for frames in the order they were decoded, when theirs may be missing, shuffled or reset."""
    step = 1 / (packets.stated_rate or _FALLBACK_RATE)
    if NO_TIME in pts:
        return Timeline(np.arange(len(pts)) * step, 1 / step)
    # AVI numbers frames in stored order, which sorting undoes. Joined recordings restart their clocks.
    gaps = np.diff(np.sort(pts) if packets.timed else pts) * packets.tick
    times = np.cumsum([0, *np.where(gaps > 0, gaps, step)])
    return Timeline.measured(times, packets.last_duration, packets.stated_rate)


def _packet_ranges(packets: Packets, positions: np.ndarray) -> list[list[int]]:
    """The [first, last] stretches of packets that must be decoded to get the frames stored at `positions`."""
    keys = np.flatnonzero(packets.key)
    ranges: list[list[int]] = []
    for position in np.sort(positions).tolist():
        before = int(np.searchsorted(keys, position, "right")) - 1
        # In an open group, a frame shown before its keyframe also depends on the group before.
        if before >= 0 and packets.pts[keys[before]] > packets.pts[position]:
            before -= 1
        first = int(keys[before]) if before >= 0 else 0
        if ranges and first <= ranges[-1][1] + 1:
            ranges[-1][1] = position
        else:
            ranges.append([first, position])
    return ranges


def _decode_at(file: MediaFile, packets: Packets, positions: np.ndarray) -> Generator[Any, None, None]:
    """The frames stored at `positions`, which are in order of time."""
    ranges, done = _packet_ranges(packets, positions), 0
    unbroken = [[0, int(positions.max())]]
    try:
        with closing(_decode_exactly(file, ranges, packets.pts[positions].tolist())) as frames:
            for frame in frames:
                done += 1
                yield frame
    except PacketMismatch:
        if ranges == unbroken:
            raise
        # Not every keyframe is a clean place to start: in open groups and rolling refresh, say.
        yield from _decode_exactly(file, unbroken, packets.pts[positions[done:]].tolist())


def _decode_exactly(
    file: MediaFile, ranges: list[list[int]], expected: list[int]
) -> Generator[Any, None, None]:
    """The frames with the `expected` times, each decoded without error."""
    wanted, count = set(expected), 0
    with open_stream(file) as stream:
        import av

        try:
            latest = NO_TIME
            for frame in _decode_ranges(stream, ranges, wanted):
                if frame.pts is None or frame.pts <= latest:
                    raise PacketMismatch
                latest = frame.pts
                if frame.pts in wanted:
                    if frame.pts != expected[count] or frame.is_corrupt:
                        raise PacketMismatch
                    count += 1
                    yield frame
        except av.FFmpegError as error:
            raise PacketMismatch("some frames have errors, which the decoder hides") from error
    if count < len(expected):
        raise PacketMismatch


def _decode_ranges(stream: Any, ranges: list[list[int]], wanted: set[int]) -> Iterator[Any]:
    decoder = _decoder(stream)
    decoder.thread_type = "AUTO"
    decoder.options |= {"err_detect": "explode"}
    # Only H.264 marks reliably the frames that no other depends on. AVI's times are in stored order.
    may_skip = decoder.name == "h264" and stream.container.format.name != "avi"
    packets = enumerate(packets_of(stream))
    for first, last in ranges:
        for position, packet in packets:
            if position >= first:
                if may_skip:
                    decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
                yield from decoder.decode(packet)
            if position == last:
                break
        yield from decoder.decode(None)
        decoder.flush_buffers()


def _decode_all(file: MediaFile, faults: list[str]) -> Generator[Any, None, None]:
    """Every frame that can be decoded. What goes wrong is added to `faults`."""
    with open_stream(file) as stream:
        import av

        decoder = _decoder(stream)

        def decode(packet: Any) -> list[Any]:
            try:
                return [frame for frame in decoder.decode(packet) if not frame.is_corrupt]
            except av.FFmpegError:
                faults.append("some frames cannot be decoded")
                return []

        try:
            # A corrupt packet is decoded only if more follow. At the end, it is a frame cut in half.
            corrupt = None
            for packet in packets_of(stream):
                if corrupt is not None:
                    yield from decode(corrupt)
                corrupt = packet if packet.is_corrupt else None
                if corrupt is None:
                    yield from decode(packet)
        except av.FFmpegError:
            faults.append("reading stopped early")
        yield from decode(None)


def _decoder(stream: Any) -> Any:
    import av

    decoder = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha and (name := _ALPHA_DECODERS.get(decoder.name)) in av.codecs_available:
        decoder = av.CodecContext.create(name, "r")
    # A stream may grow past the size in its header.
    decoder.options = {"max_pixels": str(min(int(limits.PIXELS.value), 2**31 - 1))}
    return decoder


class _FrameConverter:
    """Turns decoded frames into upright RGB at the size of the first."""

    def __init__(self, name: str, first: Any, pixel_aspect: float) -> None:
        from av.video.reformatter import VideoReformatter

        limits.check_pixels(name, (first.width, first.height))
        self._reformatter = VideoReformatter()
        self._stored = first.width, first.height
        self._format = "rgba" if any(part.is_alpha for part in first.format.components) else "rgb24"
        # The display matrix sends a stored (x, y) to (a x + c y, b x + d y).
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
        self._transposed = abs(b) > abs(a)
        across, down = (c, b) if self._transposed else (a, d)
        self._steps = -1 if down < 0 else 1, -1 if across < 0 else 1
        self.size = (first.height, first.width) if self._transposed else self._stored
        if transfer := _HDR_TRANSFERS.get(getattr(first, "color_trc", 0)):
            caution(
                f"{name} is HDR ({transfer}) and is read without tone mapping, so it looks pale. "
                "Export it as SDR if colour matters."
            )
        if is_distorted(pixel_aspect):
            caution(
                f"{name} has pixels {pixel_aspect:.2f} times as wide as they are tall. It is read as stored, "
                "so shapes look distorted. Export it with square pixels if shape matters."
            )

    def pixels(self, frame: Any) -> np.ndarray:
        stored = to_rgb(self._reformatter.reformat(frame, *self._stored, self._format).to_ndarray())
        turned = stored.swapaxes(0, 1) if self._transposed else stored
        return turned[:: self._steps[0], :: self._steps[1]]
