from fractions import Fraction

import numpy as np
import pytest


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """The folder of awkward files."""
    pytest.importorskip("av")
    from tests.support.awkward.media import write_media

    folder = tmp_path_factory.mktemp("awkward")
    write_media(folder)
    return folder


@pytest.fixture(scope="session")
def write_clip(tmp_path_factory):
    """Writes moving noise, in which any wrong frame, colour or filter shows."""
    av = pytest.importorskip("av")

    def write(name="clip.mp4", count=60, rate=30, size=(96, 64), codec="libx264", **options):
        path = tmp_path_factory.mktemp("clip") / name
        width, height = size
        noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
        with av.open(str(path), "w") as container:
            stream = container.add_stream(codec, rate=Fraction(rate), options=options)
            stream.width, stream.height = size
            for index in range(count):
                pixels = np.roll(noise, 2 * index, axis=1)
                pixels[:8] = index % 256
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode())
        return path

    return write
