"""Write 74 small picture and video files, as people really have them, and manifest.json.

Usage: python -m tests.support.awkward.media OUTPUT_FOLDER
A file whose encoder is missing is left out and listed under "skipped".

Seen upright, every readable file shows four quadrants: red top-left, green
top-right, blue bottom-left, yellow bottom-right, or the variation that its entry
states. Videos also have a grey bar across the middle whose level tells the time.

manifest.json has "sample_points" (x, y as fractions of the upright picture, in the
order top-left, top-right, bottom-left, bottom-right), "time_bar", "skipped" and
"files", which maps each file name to:

  kind           "image" or "video": what the file is offered as
  expect         "ok"; "error" (a clear error that names the file); or
                 "error_or_warning" (that error, or the intact frames and a warning)
  note           what is unusual about the file
  width, height  upright size in pixels
  quadrants      RGB at the four sample points, in every frame, before any resizing
  tolerance      largest accepted difference per channel
  duration       videos: seconds from the first frame to the end of the last
  frame_times    videos: when each frame appears, in seconds after the first

Entries that expect "error" stop at "note". For "error_or_warning", duration and
frame_times describe the file before it was cut.
"""

import argparse
import json
from pathlib import Path

from tests.support.awkward.pictures import write_images
from tests.support.awkward.scene import Folder
from tests.support.awkward.videos import write_videos


def write_media(folder):
    """Write every file into `folder`, and return the manifest."""
    out = Folder(folder)
    write_images(out)
    write_videos(out)
    manifest = out.manifest()
    (out.path / "manifest.json").write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    return manifest


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the files and manifest.json go")
    written = write_media(parser.parse_args().folder)
    print(f"{len(written['files'])} files written")
    for name, reason in written["skipped"].items():
        print(f"skipped {name}: {reason}")
