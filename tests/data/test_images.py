import numpy as np
import PIL.Image
import pytest

from moe_transformer import UserError
from moe_transformer.data import read_image, write_png

GREY = np.arange(0, 240, 10, np.uint8).reshape(4, 6, 1)
COLOUR = np.concatenate([GREY, 255 - GREY, GREY // 2], axis=2)


def saved(path, image, **options):
    image.save(path, **options)
    return path


@pytest.mark.parametrize("image", [GREY, COLOUR, GREY[:1, :1], COLOUR[:, :1]])
def test_a_written_image_is_read_back(tmp_path, image):
    write_png(tmp_path / "a.png", image)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), image, strict=True)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("a.png", PIL.Image.fromarray(COLOUR).quantize(), COLOUR),
        ("a.gif", PIL.Image.fromarray(GREY[..., 0]), GREY),
        ("a.png", PIL.Image.fromarray(COLOUR).convert("RGBA"), COLOUR),
        ("a.tif", PIL.Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("a.png", PIL.Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), GREY),
        ("a.pgm", PIL.Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), GREY),
        ("a.png", PIL.Image.fromarray(GREY[..., 0] > 99), (GREY > 99) * np.uint8(255)),
        ("a.png", PIL.Image.fromarray(np.dstack([0 * GREY, GREY])), 255 - GREY),
    ],
)
def test_every_mode_gives_what_a_viewer_shows(tmp_path, name, image, expected):
    np.testing.assert_array_equal(read_image(saved(tmp_path / name, image)), expected, strict=True)


def test_a_photo_is_turned_upright(tmp_path):
    exif = PIL.Image.Exif()
    exif[PIL.Image.ExifTags.Base.Orientation] = 6
    path = saved(tmp_path / "a.png", PIL.Image.fromarray(np.rot90(COLOUR)), exif=exif)
    np.testing.assert_array_equal(read_image(path), COLOUR)


def test_a_shape_crops_the_centre_and_sets_the_channels(tmp_path):
    write_png(tmp_path / "a.png", GREY)
    for source in tmp_path / "a.png", GREY:
        np.testing.assert_array_equal(read_image(source, (4, 4, 3)), GREY[:, 1:5].repeat(3, 2))
    photo = saved(tmp_path / "a.jpg", PIL.Image.new("RGB", (400, 300), (90, 90, 90)))
    np.testing.assert_array_equal(read_image(photo, (5, 7, 1)), np.full((5, 7, 1), 90))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>", "empty, damaged or in none of the formats"),
        (b"P5 9 9 255 abc", "cannot be read as an image"),
        (b"Pf 1 1 -1.0 \0\0\0\0", "32-bit pixels"),
        (b"P5 9000 9000 255 ", "over the limit"),
        (b"P5 10000 10000 255 ", "over the limit"),
        (b"P5 90000 90000 255 ", "over the limit"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(UserError, match=f"a.png .*{message}"):
        read_image(tmp_path / "a.png")


def test_other_mistakes_are_named(tmp_path):
    first, second = PIL.Image.fromarray(COLOUR), PIL.Image.fromarray(255 - COLOUR)
    with pytest.raises(UserError, match="several frames"):
        read_image(saved(tmp_path / "a.gif", first, save_all=True, append_images=[second]))
    with pytest.raises(UserError, match="does not exist"):
        read_image(tmp_path / "b.png")
    with pytest.raises(UserError, match="cannot be written"):
        write_png(tmp_path / "no" / "a.png", GREY)
    with pytest.raises(UserError, match="uint8"):
        write_png(tmp_path / "a.png", GREY / 255)
