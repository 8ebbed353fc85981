"""The pictures among the awkward files."""

import io

import numpy as np
from PIL import Image, features

from tests.support.awkward.scene import (
    AWKWARD_NAME,
    BLACK,
    BLUE,
    COLOURS,
    GREEN,
    GREYS,
    HEIGHT,
    LOSSLESS,
    RED,
    WHITE,
    WIDTH,
    cut,
    scene,
)

ERROR_PAGE = b"<!DOCTYPE html>\n<html><body><h1>404 Not Found</h1></body></html>\n"

# How the upright picture is stored under each EXIF orientation.
EXIF_STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, 1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def picture(pixels):
    return Image.fromarray(np.ascontiguousarray(pixels))


def saved(image, file_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def oriented(orientation, file_format, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = picture(EXIF_STORED[orientation](scene()))
    return saved(stored, file_format, exif=exif.tobytes(), **options)


def paletted(colours):
    image = picture(scene([0, 1, 2, 3]))
    image.putpalette([channel for colour in colours for channel in colour])
    return image


HIDDEN, ON_WHITE = [RED, GREEN, BLUE, BLACK], [RED, GREEN, BLUE, WHITE]
CLEAR_CORNER = scene([255, 255, 255, 0])
CLEAR = "bottom-right is transparent over black and reads as white"


def write_images(out):
    for write in (
        write_plain,
        write_transparent,
        write_grey,
        write_newer_formats,
        write_odd_names_and_sizes,
        write_damaged,
    ):
        write(out)


def write_plain(out):
    rgb = picture(scene())
    jpeg, png = saved(rgb, "JPEG", quality=90), saved(rgb, "PNG")
    out.image("plain.jpg", jpeg, "baseline JPEG")
    out.image("plain.png", png, "8-bit RGB PNG", tolerance=LOSSLESS)
    out.image(
        "plain.bmp",
        saved(picture(scene(size=(129, 86))), "BMP"),
        "24-bit BMP with padded rows",
        size=(129, 86),
        tolerance=LOSSLESS,
    )
    out.image("progressive.jpg", saved(rgb, "JPEG", quality=90, progressive=True), "progressive JPEG")
    out.image(
        "cmyk.jpg", saved(rgb.convert("CMYK"), "JPEG", quality=90), "CMYK JPEG without a colour profile"
    )
    for orientation in EXIF_STORED:
        out.image(
            f"exif_{orientation}.jpg",
            oriented(orientation, "JPEG", quality=90),
            f"EXIF orientation {orientation}",
        )


def write_transparent(out):
    rgba = picture(np.dstack([scene(HIDDEN), CLEAR_CORNER]))
    grey_alpha = picture(np.dstack([scene([40, 100, 160, 0]), CLEAR_CORNER]))
    for name, data, what, quadrants in [
        ("alpha_rgba.png", saved(rgba, "PNG"), "RGBA", ON_WHITE),
        ("alpha_la.png", saved(grey_alpha, "PNG"), "grey with alpha", [*GREYS[:3], WHITE]),
        ("alpha_palette.png", saved(paletted(HIDDEN), "PNG", transparency=3), "palette", ON_WHITE),
        ("alpha_palette.gif", saved(paletted(HIDDEN), "GIF", transparency=3), "GIF", ON_WHITE),
        (
            "alpha_colour_key.png",
            saved(picture(scene(HIDDEN)), "PNG", transparency=BLACK),
            "RGB with one transparent colour",
            ON_WHITE,
        ),
    ]:
        out.image(name, data, f"{what}; {CLEAR}", quadrants, tolerance=LOSSLESS)
    half = picture(np.dstack([scene(HIDDEN), scene([255, 255, 255, 128])]))
    out.image(
        "alpha_half.png",
        saved(half, "PNG"),
        "bottom-right is half-transparent black and reads as mid grey",
        [RED, GREEN, BLUE, (127, 127, 127)],
        tolerance=LOSSLESS,
    )
    out.image("palette.png", saved(paletted(COLOURS), "PNG"), "opaque palette PNG", tolerance=LOSSLESS)
    out.image(
        "palette_swapped.png",
        saved(paletted(COLOURS[::-1]), "PNG"),
        "the indices of palette.png with the colours reversed",
        COLOURS[::-1],
        tolerance=LOSSLESS,
    )


def write_grey(out):
    grey = scene(GREYS)[..., 0]
    deep = grey.astype(np.uint16) * 257
    big_endian = Image.frombytes("I;16B", (WIDTH, HEIGHT), deep.astype(">u2").tobytes())
    out.image("grey.jpg", saved(picture(grey), "JPEG", quality=90), "one-channel JPEG", GREYS)
    for name, image, file_format in [
        ("grey16.png", picture(deep), "PNG"),
        ("grey16.tif", picture(deep), "TIFF"),
        ("grey16_big_endian.tif", big_endian, "TIFF"),
    ]:
        out.image(
            name,
            saved(image, file_format),
            "16-bit grey; 0..65535 scales to 0..255",
            GREYS,
            tolerance=LOSSLESS,
        )
    out.image(
        "one_bit.png",
        saved(picture(scene([0, 1, 1, 1]) > 0), "PNG"),
        "1-bit; only top-left is black",
        [BLACK, WHITE, WHITE, WHITE],
        tolerance=LOSSLESS,
    )


def write_newer_formats(out):
    rgb, rgba = picture(scene()), picture(np.dstack([scene(HIDDEN), CLEAR_CORNER]))
    later = [picture(scene(COLOURS[i:] + COLOURS[:i])) for i in (1, 2)]
    out.image(
        "animated.gif",
        saved(rgb, "GIF", save_all=True, append_images=later, duration=100),
        "three frames; as an image it is the first",
        tolerance=LOSSLESS,
    )

    if features.check("webp"):
        out.image("plain.webp", saved(rgb, "WEBP", quality=90), "lossy WebP")
        out.image(
            "alpha.webp",
            saved(rgba, "WEBP", lossless=True, exact=True),
            f"WebP; {CLEAR}",
            ON_WHITE,
            tolerance=LOSSLESS,
        )
        out.image("really_webp.jpg", saved(rgb, "WEBP", quality=90), "a WebP named .jpg")
    else:
        out.skipped["*webp*"] = "no WebP encoder"
    if "avif" in features.get_supported_modules():
        out.image("plain.avif", saved(rgb, "AVIF", quality=90, max_threads=1), "AVIF")
    else:
        out.skipped["plain.avif"] = "no AVIF encoder"
    try:
        import pillow_heif
    except ImportError:
        out.skipped["*.heic"] = "pillow-heif is not installed"
    else:
        pillow_heif.register_heif_opener()
        out.image("plain.heic", saved(rgb, "HEIF", quality=90), "HEIC")
        out.image(
            "rotated.heic",
            oriented(6, "HEIF", quality=90),
            "HEIC stored sideways; the container and EXIF describe the same single turn",
        )


def write_odd_names_and_sizes(out):
    jpeg, png = saved(picture(scene()), "JPEG", quality=90), saved(picture(scene()), "PNG")
    out.image("really_png.jpg", png, "a PNG named .jpg", tolerance=LOSSLESS)
    out.image("IMG_0001.JPG", jpeg, "upper-case extension")
    out.image("no_extension", jpeg, "a JPEG with no extension")
    out.image(f"{AWKWARD_NAME}.png", png, "spaces, '#', '%' and Chinese in the name", tolerance=LOSSLESS)

    out.image(
        "size_1x1.png",
        saved(Image.new("RGB", (1, 1), RED), "PNG"),
        "one red pixel",
        [RED] * 4,
        (1, 1),
        LOSSLESS,
    )
    for size, note in [
        ((300, 3), "three rows, easily taken for three channels"),
        ((332, 27), "a line of text's shape, lower than one 28-pixel cell"),
        ((10, 3000), "aspect ratio 300"),
    ]:
        out.image(
            f"size_{size[0]}x{size[1]}.png",
            saved(picture(scene(size=size)), "PNG"),
            note,
            size=size,
            tolerance=LOSSLESS,
        )


def write_damaged(out):
    # Grain makes the pixel data outweigh the headers, so a cut falls inside the picture.
    grain = np.random.default_rng(0).integers(0, 8, (HEIGHT, WIDTH, 1), dtype=np.uint8)
    grainy = picture(scene() + grain)
    for name, data, note in [
        ("empty.jpg", b"", "zero bytes"),
        ("truncated.jpg", cut(saved(grainy, "JPEG", quality=90)), "download stopped at 60%"),
        ("truncated.png", cut(saved(grainy, "PNG")), "download stopped at 60%"),
        ("really_html.jpg", ERROR_PAGE, "an error page saved as .jpg"),
    ]:
        out.add(name, data, "image", "error", note)
