"""Video whose container hides something: a rate, a stream, transparency, the shape of its pixels."""

from fractions import Fraction

import numpy as np
import pytest

from workbench.media import load_video

av = pytest.importorskip("av")
pytestmark = pytest.mark.filterwarnings("error")


def add_stream(container, codec, size=(64, 48), rate=10, pix_fmt="yuv420p", **options):
    stream = container.add_stream(codec, rate=rate, options=options)
    (stream.width, stream.height), stream.pix_fmt = size, pix_fmt
    return stream


def greys(stream, levels):
    """The packets of one flat frame for each level."""
    for level in levels:
        pixels = np.full((stream.height, stream.width, 3), level, np.uint8)
        yield from stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24"))
    yield from stream.encode()


def levels_of(video):
    return video.frames.mean(axis=(1, 2, 3)).tolist()


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_transparent_webm_is_laid_over_white(tmp_path, codec):
    path = tmp_path / "sticker.webm"
    with av.open(str(path), "w") as container:
        stream = add_stream(container, codec, pix_fmt="yuva420p", g="4", **{"auto-alt-ref": "0"})
        for index in range(12):
            pixels = np.zeros((48, 64, 4), np.uint8)
            pixels[:, :32], pixels[:, 32:, 3] = (220, 30, 30, 255), 20 * index
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgba")))
        container.mux(stream.encode())
    for count, indices in (2, [0, 11]), (12, range(12)):
        frames = load_video(path, nframes=count).frames.astype(int)
        assert np.abs(frames[:, 24, 8] - (220, 30, 30)).max() <= 4
        assert np.abs(frames[:, 24, 56].T - [255 - 20 * index for index in indices]).max() <= 4


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
@pytest.mark.parametrize("thumbnail_first", [True, False])
def test_a_thumbnail_track_is_not_the_video(tmp_path, name, thumbnail_first):
    tracks = [[255], range(0, 200, 20)][:: 1 if thumbnail_first else -1]
    with av.open(str(tmp_path / name), "w") as container:
        streams = [add_stream(container, "libx264") for _ in tracks]
        container.mux([packet for stream, levels in zip(streams, tracks) for packet in greys(stream, levels)])
    assert levels_of(load_video(tmp_path / name, nframes=10)) == pytest.approx(range(0, 200, 20), abs=3)


@pytest.mark.parametrize("rate", [10, Fraction(30000, 1001)], ids=str)
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("raw.h264", "libx264", {}),
        ("raw.hevc", "libx265", {"x265-params": "log-level=none:pools=none", "preset": "ultrafast"}),
    ],
)
def test_a_raw_stream_keeps_its_own_rate(write_clip, name, codec, options, rate):
    video = load_video(write_clip(name, 6, rate, codec=codec, **options), nframes=6)
    assert video.timestamps == pytest.approx(np.arange(6) / float(rate), abs=1e-3)


@pytest.mark.parametrize(("aspect", "stated"), [(Fraction(4, 3), "1.33"), (Fraction(1, 2), "0.50")])
def test_pixels_that_are_not_square_are_read_as_stored_with_a_warning(write_clip, aspect, stated):
    path = write_clip(count=2, **{"x264-params": f"sar={aspect}"})
    with pytest.warns(UserWarning, match=f"clip.mp4 has pixels {stated} times as wide"):
        assert load_video(path).frames.shape == (2, 64, 96, 3)


def test_pixels_that_are_nearly_square_pass_in_silence(write_clip):
    assert len(load_video(write_clip(count=2, **{"x264-params": "sar=64/63"}))) == 2


@pytest.mark.parametrize(
    ("height", "rate", "pix_fmt"), [(576, 25, "yuv420p"), (480, Fraction(30000, 1001), "yuv411p")]
)
def test_dv_from_a_camcorder(tmp_path, height, rate, pix_fmt):
    with av.open(str(tmp_path / "tape.dv"), "w") as container:
        container.mux(
            list(greys(add_stream(container, "dvvideo", (720, height), rate, pix_fmt), [0, 60, 120, 180]))
        )
    with pytest.warns(UserWarning, match="times as wide"):
        video = load_video(tmp_path / "tape.dv")
    assert video.source_size == (720, height)
    assert levels_of(video) == pytest.approx([0, 60, 120, 180], abs=3)
    assert video.timestamps == pytest.approx(np.arange(4) / float(rate), abs=1e-3)


@pytest.mark.parametrize("lost", [1, 100, 187, 5 * 188 + 60])
def test_a_capture_that_starts_in_the_middle_of_a_packet(write_clip, lost):
    path = write_clip("whole.ts", 20, 10, g="10", bf="0", sc_threshold="0")
    with av.open(str(path)) as container:
        every = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    video = load_video(path.read_bytes()[lost:], nframes=100)
    # The first packet is a table of names, and the sixth is part of the first keyframe.
    assert np.array_equal(video.frames, every if lost < 188 else every[10:])
