"""Know a picture or video by its content."""

import hashlib
from typing import Any

import numpy as np

from workbench.media.images import arrays
from workbench.media.images.loading import decode_picture
from workbench.media.sources.files import MediaFile
from workbench.media.video.frames import Video


def content_digest(content: Any) -> str:
    """Of a file's bytes, or of the pixels of something already decoded. Saved runs hold these."""
    if isinstance(content, MediaFile):
        stream: Any = content.open()
        with stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    if isinstance(content, list):
        return hashlib.sha256(" ".join(map(content_digest, content)).encode()).hexdigest()
    if isinstance(content, Video):
        return _array_digest(content.frames, content.timestamps, content.fps, content.source_size)
    if arrays.is_array(content):
        return _array_digest(arrays.to_numpy(content))
    picture = decode_picture(content)
    if picture.profile_matters:  # then it can be read in two ways
        return _array_digest(np.asarray(picture.pixels), picture.pixels.mode, picture.profile)
    return _array_digest(np.asarray(picture.rgb()))


def _array_digest(pixels: np.ndarray, *facts: Any) -> str:
    sha = hashlib.sha256(repr((pixels.shape, pixels.dtype.name, *facts)).encode())
    sha.update(np.ascontiguousarray(pixels).data)
    return sha.hexdigest()
