"""Recognise a file by its first bytes.

These tables are also the only decoders that a file can reach. Left to guess, FFmpeg would follow
playlists to other files and URLs, and Pillow would hand PostScript to Ghostscript.
"""

import re

from workbench.errors import InputError
from workbench.prompt import Kind

_PICTURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}.\0\0\0",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....){1,6}avi[fs])",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
    "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "PPM": rb"P[1-6]\s",
    "QOI": rb"qoif",
}

_VIDEOS = {
    "mov": rb"....(ftyp(?!crx )|styp|moov|mdat|free|wide|skip)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI",
    "mpeg": rb"\0\0\x01\xba",
    "mpegvideo": rb"\0\0\x01\xb3",
    "flv": rb"FLV\x01",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "ogg": rb"OggS",
    "mxf": rb"\x06\x0e\x2b\x34",
    "ivf": rb"DKIF",
    "yuv4mpegpipe": rb"YUV4MPEG2",
    "dv": rb"\x1f\x07\0[\x3f\xbf]",
    "hevc": rb"\0\0\0?\x01[\x40\x46]\x01",
    "h264": rb"\0\0\0?\x01[\x06\x09\x27\x47\x67]",
    # Last, since it is the loosest: a capture may begin in the middle of a packet.
    "mpegts": rb"(G.{187}){3}|(....G.{187}){3}|.{1,187}(G.{187}){4}",
}

_OTHERS = {
    "an SVG drawing. Export it as PNG": rb"(?i)\s*(<\?xml.*)?<svg",
    "a web page, perhaps an error page. Download the file itself": rb"(?i)\s*<(!doctype|html|\?xml)",
    "a camera's raw file. Export it as JPEG": rb"....ftypcrx |FUJIFILMCCD-RAW|IIR[OS]|IIU\0",
    "a PDF. Render its pages as pictures": rb"%PDF",
    "a playlist, and those are never followed. Pass the video itself": rb"#EXTM3U|ffconcat",
    "a Git LFS pointer. Run `git lfs pull`": rb"version https://git-lfs",
}


def picture_format(head: bytes) -> str | None:
    """Pillow's name for the format."""
    return _match(_PICTURES, head)


def video_format(head: bytes) -> str | None:
    """FFmpeg's name for the demuxer."""
    return None if picture_format(head) else _match(_VIDEOS, head)


def identify(name: str, head: bytes) -> tuple[Kind, str]:
    """The file's kind and its format. Any other file is refused, with what it seems to be."""
    if found := picture_format(head):
        return "image", found
    if found := video_format(head):
        return "video", found
    what = _match(_OTHERS, head) or "not a picture or video in a known format. Convert it to PNG, JPEG or MP4"
    raise InputError(f"{name} is {what}.")


def _match(signatures: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, pattern in signatures.items() if re.match(pattern, head, re.DOTALL)), None)
