"""Pictures and a small model that ship with the package, so that examples run offline."""

from workbench.samples.clips import write_clip
from workbench.samples.files import data_dir, photo, shapes_model

__all__ = ["data_dir", "photo", "shapes_model", "write_clip"]
