"""Pictures and video, from whatever a user has to the pixels that a model takes. See docs/media.md."""

from workbench.media.budget import Budget
from workbench.media.fit import Fitted, fit_image, fit_video, image_size
from workbench.media.images.loading import load_image
from workbench.media.messages import origin, parse_part, process_vision_info
from workbench.media.resize import resize_image, smart_resize
from workbench.media.sources.files import resolve
from workbench.media.video.frames import Video
from workbench.media.video.reading import load_video, media_kind
from workbench.params import MediaOptions

__all__ = [
    "Budget",
    "Fitted",
    "MediaOptions",
    "Video",
    "fit_image",
    "fit_video",
    "image_size",
    "load_image",
    "load_video",
    "media_kind",
    "origin",
    "parse_part",
    "process_vision_info",
    "resize_image",
    "resolve",
    "smart_resize",
]
