"""Find the part of an AVIF picture that is meant to be shown. Pillow decodes all of it."""

import struct
from collections.abc import Iterator
from fractions import Fraction

from workbench.cautions import caution

Crop = tuple[int, int, int, int]  # left, top, right and bottom, before any rotation or mirroring


def find_crop(data: bytes, size: tuple[int, int], name: str) -> Crop | None:
    """From the main picture's `clap` property, which gives a size and the offset of its centre."""
    try:
        properties = _main_properties(memoryview(data))
        # A decoder that has cropped already reports another size than the stored one.
        if b"clap" not in properties or struct.unpack_from(">II", properties[b"ispe"], 4) != size:
            return None
        terms = struct.unpack_from(">IIIIiIiI", properties[b"clap"])
        width, height, across, down = map(Fraction, terms[::2], terms[1::2])
        left, top = (size[0] - width) / 2 + across, (size[1] - height) / 2 + down
        if 0 <= left <= size[0] - width and 0 <= top <= size[1] - height and min(width, height) >= 1:
            return int(left), int(top), int(left + width), int(top + height)
    except (struct.error, LookupError, ZeroDivisionError):
        pass
    caution(f"{name} has a crop that is unreadable or lies outside the picture, and is read whole.")
    return None


def _main_properties(data: memoryview) -> dict[bytes, memoryview]:
    """A thumbnail or an alpha plane has properties of its own, in the same list."""
    meta = next((body for kind, body in _boxes(data) if kind == b"meta"), None)
    parts = {} if meta is None else dict(_boxes(meta[4:]))
    if b"pitm" not in parts:  # an animation need not hold a still picture
        return {}
    [main] = struct.unpack_from(">I" if parts[b"pitm"][0] else ">H", parts[b"pitm"], 4)
    listed = list(_boxes(dict(_boxes(parts[b"iprp"]))[b"ipco"]))
    tables = (body for kind, body in _boxes(parts[b"iprp"]) if kind == b"ipma")
    return dict(listed[number - 1] for table in tables for number in _property_numbers(table, main) if number)


def _property_numbers(table: memoryview, wanted: int) -> list[int]:
    """Counted from 1. The top bit of each says whether the property is essential."""
    entry = struct.Struct(">IB" if table[0] else ">HB")
    code, mask = ("H", 0x7FFF) if table[3] & 1 else ("B", 0x7F)
    offset = 8
    for _ in range(struct.unpack_from(">I", table, 4)[0]):
        item, count = entry.unpack_from(table, offset)
        numbers = struct.Struct(f">{count}{code}")
        if item == wanted:
            return [number & mask for number in numbers.unpack_from(table, offset + entry.size)]
        offset += entry.size + numbers.size
    return []


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The type and body of each. A length of 0 runs to the end, and 1 says that a 64-bit length follows."""
    while len(data) >= 8:
        (length, kind), header = struct.unpack_from(">I4s", data), 8
        if length == 1:
            [length], header = struct.unpack_from(">Q", data, 8), 16
        length = max(length or len(data), header)
        yield kind, data[header:length]
        data = data[length:]
