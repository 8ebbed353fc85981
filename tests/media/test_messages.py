"""Message parts, and where processed items came from."""

import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
from PIL import Image, ImageCms

from workbench import samples
from workbench.errors import InputError
from workbench.media import Budget, MediaOptions, fit_video, origin, parse_part, process_vision_info


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"type": "image"}, ("image", None, {})),
        ({"image": "a", "max_pixels": 900}, ("image", "a", {"max_pixels": 900})),
        ({"type": "image", "url": "a", "text": None}, ("image", "a", {})),
        ({"type": "image_url", "image_url": "a"}, ("image", "a", {})),
        ({"type": "image_url", "image_url": {"url": "a", "detail": "high"}}, ("image", "a", {})),
        (
            {"type": "image_url", "image_url": {"url": "a", "detail": "low"}},
            ("image", "a", {"detail": "low"}),
        ),
        ({"type": "video_url", "video_url": {"url": "a"}, "fps": 1}, ("video", "a", {"fps": 1})),
        ({"type": "video", "video": ["a"], "sample_fps": 4}, ("video", ["a"], {"fps": 4})),
        ({"type": "video", "video": ["a"], "sample_fps": "1"}, ("video", ["a"], {"fps": 1})),
        ({"video": "a", "sample_fps": 2, "max_frames": 8}, ("video", "a", {"max_frames": 8})),
        ({"type": "image_url", "image_url": {"url": "a", "detail": "original"}}, ("image", "a", {})),
        ({"type": "input_image", "image_url": "a", "detail": "auto", "uuid": "b"}, ("image", "a", {})),
    ],
)
def test_parts(part, expected):
    kind, source, options = parse_part(part)
    assert (kind, source, options.given()) == expected


def test_text_is_not_media():
    assert parse_part({"type": "text", "text": "a", "image": None}) is None


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "imag"}, "Did you mean 'image'"),
        ({"type": "image", "image": "a", "maxpixels": 9}, "Did you mean 'max_pixels'"),
        ({"type": "image", "image": "a", "fps": 1}, "'fps'"),
        ({"type": "image", "image": "a", "url": "b"}, "both image and url"),
        ({"type": "image_url", "image_url": {}}, "no 'url'"),
        ({"type": "image_url", "image_url": {"url": "a", "detail": "lo"}}, "Did you mean 'low'"),
        ({"type": "text", "text": "a", "image": "b"}, "'image'"),
        (3, "must be a dict"),
        ({"type": "image_url", "image_url": {}, "uuid": "a"}, "uuid cannot stand for the image"),
        ({"type": "image_embeds", "image_embeds": "a"}, "'image_embeds' is not supported: send the picture"),
        ({"audio_url": "a"}, "'audio_url' is not supported: send a transcript"),
        ({"video": ["a"], "raw_fps": "fast"}, "raw_fps='fast'"),
    ],
)
def test_bad_parts(part, message):
    with pytest.raises(InputError, match=message):
        parse_part(part)


def test_conversations_keep_their_order():
    small, large = ({"type": "image", "image": Image.new("RGB", (side, side))} for side in (56, 112))
    images, videos = process_vision_info(
        [[user(large), {"role": "assistant", "content": "Hm."}], [user(small)]]
    )
    assert ([image.width for image in images], videos) == ([112, 56], None)
    assert process_vision_info([{"role": "user", "content": "Hello"}]) == (None, None)
    with pytest.raises(InputError, match="no source"):
        process_vision_info([user({"type": "image"})])


def test_a_picture_remembers_its_upright_original_until_it_changes(awkward):
    [image], _ = process_vision_info([user({"image": awkward / "exif_6.jpg", "max_pixels": 5000})])
    original, options = origin(image)
    assert (image.size, original.pixels.size, options) == (
        (84, 56),
        (192, 128),
        MediaOptions(max_pixels=5000),
    )
    assert origin(image.copy()) is origin(pickle.loads(pickle.dumps(image))) is origin("text") is None
    image.putpixel((0, 0), (1, 2, 3))
    assert origin(image) is None
    held = weakref.ref(original)
    del image, original
    assert held() is None


def test_a_video_remembers_its_times_until_it_changes(awkward):
    _, [tensor] = process_vision_info([user({"video": awkward / "rotated_90.mp4", "nframes": 4})])
    video, options = origin(tensor)
    fitted = fit_video(video, options, Budget(28, 3136, 12845056), max_tokens=None, presized=True)
    assert np.array_equal(fitted.pixels, tensor.permute(0, 2, 3, 1))
    assert fitted.source_size == fitted.extent == (192, 128)
    assert (fitted.fps, fitted.timestamps) == (1, pytest.approx([0, 1.3, 2.6, 3.9]))
    assert origin(tensor[:2]) is None
    tensor.numpy()[3, 0, 0, 0] += 1
    assert origin(tensor) is None


def test_pictures_need_no_heavy_import(awkward):
    code = (
        "import sys; from workbench.media import load_image; load_image(sys.argv[1]);"
        "assert not {'av', 'decord', 'pillow_heif', 'torch'} & set(sys.modules);"
        "assert load_image(sys.argv[2]).size == (192, 128)"
    )
    subprocess.run([sys.executable, "-c", code, awkward / "plain.jpg", awkward / "rotated.heic"], check=True)


def test_a_list_s_rate_on_a_file_is_reported():
    with pytest.warns(UserWarning, match="only on a list of frames"):
        assert parse_part({"video": "a.mp4", "sample_fps": 4}) == ("video", "a.mp4", MediaOptions())


@pytest.mark.parametrize("count", [3, 4])
def test_raw_fps_gives_the_metadata_of_qwen_vl_utils(count):
    reference = pytest.importorskip("qwen_vl_utils")
    messages = [user({"video": [Image.new("RGB", (56, 56))] * count, "raw_fps": 30, "sample_fps": 4})]
    _, [(_, theirs)] = reference.process_vision_info(messages, return_video_metadata=True)
    _, [(tensor, ours)] = process_vision_info(messages, return_video_metadata=True)
    assert {name: ours[name] for name in theirs} == theirs
    assert origin(tensor)[0].timestamps == (0, 1 / 30, 2 / 30, 3 / 30)


def test_a_part_s_colour_profile_setting_is_honoured():
    # Swapping the red and green primaries of sRGB makes a profile under which stored red is green.
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    picture = Image.new("RGB", (56, 56), "red")
    picture.info["icc_profile"] = (
        srgb.replace(b"rXYZ", b"temp").replace(b"gXYZ", b"rXYZ").replace(b"temp", b"gXYZ")
    )
    (stored, converted), _ = process_vision_info(
        [user({"image": picture}, {"image": picture, "colour_profile": "convert"})]
    )
    assert stored.getpixel((0, 0)) == (255, 0, 0)
    assert converted.getpixel((0, 0)) == pytest.approx((0, 255, 0), abs=2)


def test_a_profile_can_be_converted_after_process_vision_info(shapes):
    rocket = samples.photo("rocket")
    [image], _ = process_vision_info([user({"type": "image", "image": rocket})])
    plain, converted = (
        shapes.ask(image, "Hi", max_tokens=1, colour_profile=way).pixels() for way in ("ignore", "convert")
    )
    assert (plain.int() - converted.int()).abs().max() > 20
