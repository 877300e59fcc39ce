import numpy as np
import pytest
from PIL import Image

from vgmt_jax.features.images import list_images, read_image

RED, WHITE = (255, 0, 0), (255, 255, 255)


def save_and_read(tmp_path, image, name, max_side=800, **options):
    image.save(tmp_path / name, **options)
    return read_image(tmp_path / name, max_side)


def test_read_image_applies_exif_rotation(tmp_path):
    sideways = Image.new("RGB", (64, 32), WHITE)
    sideways.paste(RED, (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate 90 degrees clockwise, so that the left side is on top
    pixels = save_and_read(tmp_path, sideways, "a.jpg", exif=exif)
    assert pixels.shape == (64, 32, 3)
    np.testing.assert_allclose([pixels[5, 16], pixels[58, 16]], [RED, WHITE], atol=6)


@pytest.mark.parametrize(
    ("mode", "color", "name", "expected"),
    [
        ("L", 100, "a.jpg", (100, 100, 100)),
        ("I;16", 100 * 256, "a.png", (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "a.jpg", RED),
        ("RGBA", (0, 0, 0, 0), "a.png", WHITE),
        ("LA", (0, 0), "a.png", WHITE),
    ],
)
def test_read_image_converts_any_mode_to_rgb(tmp_path, mode, color, name, expected):
    pixels = save_and_read(tmp_path, Image.new(mode, (32, 32), color), name)
    np.testing.assert_allclose(pixels[9, 9], expected, atol=3)


def test_read_image_downscales_only_large_images(tmp_path):
    assert save_and_read(tmp_path, Image.new("RGB", (4000, 2000)), "a.jpg", 640).shape == (
        320,
        640,
        3,
    )
    assert save_and_read(tmp_path, Image.new("RGB", (224, 224)), "b.jpg", 640).shape == (
        224,
        224,
        3,
    )


def test_list_images_is_recursive_and_case_insensitive(tmp_path):
    (tmp_path / "more").mkdir()
    for name in ("a.JPG", "more/b.png", "._a.JPG", "notes.txt"):
        (tmp_path / name).touch()
    assert list_images(tmp_path) == ["a.JPG", "more/b.png"]


def test_list_images_finds_images_under_any_suffix(tmp_path):
    formats = {"a.jfif": "JPEG", "b.jpe": "JPEG", "c.ppm": "PPM", "d": "PNG", "e.jpg?w=9": "JPEG"}
    for name, image_format in formats.items():
        Image.new("RGB", (32, 32), RED).save(tmp_path / name, image_format)
        np.testing.assert_allclose(read_image(tmp_path / name, 32)[9, 9], RED, atol=3)
    (tmp_path / "f.heic").touch()
    (tmp_path / "g.txt").write_text("BMX riders")
    assert list_images(tmp_path) == [*formats, "f.heic"]
