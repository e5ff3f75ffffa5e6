"""The pictures in a folder, as a viewer would show them."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from octavo.errors import OctavoError
from octavo.interop.extras import require_hub_extra

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp"),
    *(".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def find_images(folder: Path) -> list[Path]:
    """The images in `folder` and below it, in order. Hidden and other files are passed over."""
    files, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in sorted(filter(_is_visible, folders))
            if os.path.realpath(Path(parent, name)) not in visited
        ]
        paths = (Path(parent, name) for name in sorted(filter(_is_visible, names)))
        files += [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    if not files:
        raise OctavoError(
            f"The folder {folder} holds no images ({' '.join(IMAGE_SUFFIXES)}). "
            "Convert the pictures to one of these, or name a text or .npz file."
        )
    return files


def open_image(path: Path) -> "Image":
    """The upright picture in RGB, with white behind whatever is transparent."""
    require_hub_extra("PIL", "Reading images")
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OctavoError(
            f"Cannot read the image {path}: {error}. Replace or remove it."
        ) from error
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def normalized_pixels(
    pictures: list["Image"],
    height: int,
    width: int,
    mean: tuple[float, ...] = IMAGENET_MEAN,
    deviation: tuple[float, ...] = IMAGENET_DEVIATION,
) -> np.ndarray:
    """RGB pictures as one float32 array of [batch, 3, height, width]."""
    from PIL import ImageOps

    fitted = [ImageOps.fit(picture, (width, height)) for picture in pictures]
    scaled = np.array(fitted, np.float32) / 255
    normalized = (scaled - np.array(mean, np.float32)) / np.array(deviation, np.float32)
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _raise(error: OSError) -> None:
    raise error
