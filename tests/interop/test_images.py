import numpy as np
import pytest
from PIL import ExifTags, Image

from octavo import OctavoError
from octavo.interop.calibration.images import normalized_pixels, open_image
from octavo.interop.calibration.samples import read_samples

GREYS = np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4)
UPRIGHT = np.stack([GREYS] * 3, axis=-1)


def test_a_folder_gives_its_images_once_and_nothing_else(tmp_path):
    images = ["b.PNG", "cats/a.JPG", "cats/deep/c.webp"]
    strays = ["labels.csv", "Thumbs.db", "._b.PNG", ".cache/d.png", "__MACOSX/e.png"]
    for name in images + strays:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "cats" / "loop").symlink_to(tmp_path)
    assert read_samples(tmp_path).files == [tmp_path / name for name in images]


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_every_mode_gives_the_same_pixels(tmp_path, mode):
    Image.fromarray(GREYS).convert(mode).save(tmp_path / "a.tiff")
    np.testing.assert_array_equal(open_image(tmp_path / "a.tiff"), UPRIGHT)


def test_sixteen_bit_grey_is_scaled(tmp_path):
    Image.fromarray(GREYS.astype(np.uint16) * 257).save(tmp_path / "a.png")
    np.testing.assert_array_equal(open_image(tmp_path / "a.png"), UPRIGHT)


def test_a_rotated_photo_is_set_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(UPRIGHT)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(open_image(tmp_path / "a.png"), UPRIGHT)


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert (np.asarray(open_image(tmp_path / "a.png")) == 255).all()


def test_pixels_are_normalized_channel_by_channel():
    picture = Image.new("RGB", (9, 9), (255, 0, 51))
    pixels = normalized_pixels([picture], 2, 4, mean=(0.5, 0.5, 0), deviation=(0.5, 0.25, 1))
    assert (pixels.shape, pixels.dtype) == ((1, 3, 2, 4), np.float32)
    np.testing.assert_allclose(pixels[0, :, 0, 0], [1, -2, 0.2])


def test_a_folder_without_images_and_a_damaged_image_are_named(tmp_path):
    with pytest.raises(OctavoError, match="holds no images"):
        read_samples(tmp_path)
    (tmp_path / "broken.jpg").write_text("not a picture")
    with pytest.raises(OctavoError, match=r"broken\.jpg"):
        open_image(tmp_path / "broken.jpg")
