"""The videos among the awkward files."""

import os
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np

from tests.support.awkward.scene import (
    AWKWARD_NAME,
    FRAME_MS,
    HEIGHT,
    WIDTH,
    cut,
    scene_at,
)

ENCODER_OPTIONS = {
    "libx264": {"crf": "14", "bf": "0", "g": "10"},
    "libx265": {"crf": "12", "x265-params": "log-level=none:pools=none:frame-threads=1"},
    "libvpx": {"crf": "4", "b": "500k", "g": "10"},
    "libvpx-vp9": {"crf": "10", "b": "0", "g": "10"},
    "libsvtav1": {"crf": "8", "preset": "10", "svtav1-params": "lp=1"},
    "libaom-av1": {"crf": "8", "cpu-used": "8"},
    "mpeg4": {"qmin": "2", "qmax": "2", "g": "10"},
}

STEADY = list(range(0, 4000, FRAME_MS))
UNSTEADY = [*range(0, 1000, 40), *range(1000, 4000, 500), 3900]
MILLISECOND = Fraction(1, 1000)


def has_encoder(name):
    try:
        av.Codec(name, "w")
    except ValueError:
        return False
    return True


def mux_tone(container, stream, seconds):
    rate = stream.rate
    wave = 0.2 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)
    frame = av.AudioFrame.from_ndarray(wave[None].astype(np.float32), format="fltp", layout="mono")
    frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
    container.mux(stream.encode(frame))
    container.mux(stream.encode())


def encode(
    path,
    codec="libx264",
    times=STEADY,
    size=(WIDTH, HEIGHT),
    pix_fmt="yuv420p",
    options=None,
    muxer_options=None,
    start_ms=0,
    clockwise=0,
    audio=False,
    bt709=False,
):
    """Return the bytes of a clip with one frame at each of the times, in milliseconds.

    With `clockwise`, frames are stored turned back by that angle, and the container
    asks for the turn. With no `codec` there is no video stream.
    """
    muxer_options = {"fflags": "+bitexact", **(muxer_options or {})}
    with av.open(str(path), "w", options=muxer_options) as container:
        tone = container.add_stream("aac", rate=16000, layout="mono") if audio else None
        if tone is not None:
            tone.bit_rate = 16000
        if codec:
            stream = container.add_stream(
                codec, rate=1000 // FRAME_MS, options={**ENCODER_OPTIONS[codec], **(options or {})}
            )
            stream.width, stream.height = size[::-1] if clockwise % 180 else size
            stream.pix_fmt = pix_fmt
            context = stream.codec_context
            context.thread_count = 1
            if times == UNSTEADY:
                context.time_base = MILLISECOND
            if bt709:
                context.colorspace = context.color_primaries = context.color_trc = 1
            if clockwise:
                stream.set_display_rotation(-clockwise)
            packets = []
            for ms in times:
                pixels = np.rot90(scene_at(ms / 1000, size), clockwise // 90)
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
                frame = frame.reformat(format=pix_fmt, dst_colorspace="ITU709" if bt709 else "ITU601")
                frame.pts, frame.time_base = start_ms + ms, MILLISECOND
                packets += stream.encode(frame)
            for packet in packets + stream.encode():
                packet.duration = round(FRAME_MS * MILLISECOND / packet.time_base)
                container.mux(packet)
        if tone is not None:
            mux_tone(container, tone, 4)
    return path.read_bytes()


def write_videos(out):
    os.environ.setdefault("SVT_LOG", "1")

    def clip(name, note, codec="libx264", truncate=None, **settings):
        if not has_encoder(codec):
            out.skipped[name] = f"no {codec} encoder"
        elif settings.get("clockwise") and not hasattr(av.VideoStream, "set_display_rotation"):
            out.skipped[name] = "this PyAV cannot write rotation metadata"
        else:
            # Run as root, SVT-AV1 gives the calling thread real-time priority for good. This one ends.
            with ThreadPoolExecutor(1) as thread:
                data = thread.submit(encode, out.path / name, codec, **settings).result()
            if truncate == "error":
                out.add(name, cut(data), "video", "error", note)
            else:
                out.video(
                    name,
                    cut(data) if truncate else data,
                    note,
                    settings.get("times", STEADY),
                    settings.get("size", (WIDTH, HEIGHT)),
                    truncate or "ok",
                )

    clip("h264.mp4", "H.264, 10 frames a second, no B-frames")
    clip(
        "b_frames.mp4",
        "B-frames: stored order differs from display order",
        options={"bf": "3", "b_strategy": "0", "g": "20"},
    )
    for angle in (90, 180, 270):
        clip(f"rotated_{angle}.mp4", f"metadata asks for a {angle} degree clockwise turn", clockwise=angle)
    clip("variable_rate.mp4", "25 frames in the first second, then 2 a second", times=UNSTEADY)
    clip("vp9.webm", "VP9; the header has no frame count", "libvpx-vp9")
    clip(
        "recorder.webm",
        "VP8 as a browser records it: no frame count, duration or index",
        "libvpx",
        muxer_options={"live": "1"},
    )
    clip("h264.mkv", "Matroska; the header has no frame count")
    clip(
        "fragmented.mp4",
        "fragmented MP4; the header has no frame count",
        muxer_options={"movflags": "frag_keyframe+empty_moov"},
    )
    clip("mpeg4.avi", "MPEG-4 part 2 in AVI", "mpeg4")
    clip("av1.mp4", "AV1", "libsvtav1" if has_encoder("libsvtav1") else "libaom-av1")
    clip("hevc_10bit.mp4", "HEVC, 10 bits", "libx265", pix_fmt="yuv420p10le")
    clip("bt709.mp4", "tagged BT.709; decoding as BT.601 shifts the colours", bt709=True)
    clip("one_frame.mp4", "one frame", times=STEADY[:1])
    clip("three_frames.mp4", "three frames", times=STEADY[:3])
    clip("odd_size.mp4", "odd width and height, 4:4:4", size=(191, 127), pix_fmt="yuv444p")
    clip("odd_size.webm", "odd width and height, 4:2:0", "libvpx-vp9", size=(191, 127))
    clip("late_start.mp4", "the first timestamp is 10 s", start_ms=10_000)
    clip("late_start.ts", "MPEG-TS; the first timestamp is 10 s", start_ms=10_000)
    clip(
        "trimmed.mp4",
        "cut without re-encoding: an edit list hides the first 5 of 45 frames",
        times=list(range(-500, 4000, FRAME_MS)),
    )
    clip("with_audio.mp4", "the first stream is audio, the second is video", audio=True)
    clip("IMG_0002.MOV", "QuickTime with an upper-case extension")
    clip(f"{AWKWARD_NAME}.mp4", "spaces, '#', '%' and Chinese in the name")

    clip(
        "truncated.mp4",
        "download stopped at 60%; the index at the front promises every frame",
        truncate="error_or_warning",
        muxer_options={"movflags": "faststart"},
        options={"g": "1"},
    )
    clip(
        "truncated.mkv",
        "download stopped at 60%; the header promises the full duration",
        truncate="error_or_warning",
        options={"g": "1"},
    )
    clip(
        "truncated_no_index.mp4",
        "download stopped at 60%, before the index at the end",
        truncate="error",
        options={"g": "1"},
    )
    out.add(
        "audio_only.mp4",
        encode(out.path / "audio_only.mp4", codec=None, audio=True),
        "video",
        "error",
        "sound and no picture",
    )
    out.add("empty.mp4", b"", "video", "error", "zero bytes")
