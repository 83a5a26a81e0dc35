"""Image files, as uint8 arrays of height, width and channels."""

import warnings
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps

from moe_transformer.core.errors import UserError

_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM"
_MAX_PIXELS = 2**26
_MODE_OF_CHANNELS = {1: "L", 3: "RGB"}


def read_image(path: Path | np.ndarray, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Returns the image upright, on white where it is transparent, and grey (1 channel) or RGB (3).

    With a `shape` it gets those channels, and is scaled and cropped about its centre to that size.
    An array in place of the path is converted in the same way.
    """
    if isinstance(path, np.ndarray) and shape in (None, path.shape):
        return path
    image = _from_array(path) if isinstance(path, np.ndarray) else _decoded(Path(path), shape)
    if shape:
        height, width, _ = shape
        image = image.convert(_mode(shape))
        if image.size != (width, height):
            image = PIL.ImageOps.fit(image, (width, height), PIL.Image.Resampling.BICUBIC)
    return np.atleast_3d(np.array(image))


def write_png(path: Path, image: np.ndarray) -> None:
    try:
        _from_array(np.asarray(image)).save(path, "PNG")
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror or error}.") from None


def _mode(shape: tuple[int, ...]) -> str:
    if len(shape) != 3 or shape[2] not in _MODE_OF_CHANNELS:
        raise UserError(f"an image needs a height, a width and 1 or 3 channels, not {shape}.")
    return _MODE_OF_CHANNELS[shape[2]]


def _from_array(image: np.ndarray) -> PIL.Image.Image:
    if image.dtype != np.uint8:
        raise UserError(f"an image must be a uint8 array, not {image.dtype}.")
    return PIL.Image.fromarray(image[..., 0] if _mode(image.shape) == "L" else image)


def _decoded(path: Path, shape: tuple[int, ...] | None) -> PIL.Image.Image:
    too_large = UserError(f"{path} is over the limit of {_MAX_PIXELS:,} pixels. Scale it down.")
    quiet = warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning)
    try:
        with quiet, PIL.Image.open(path, formats=_FORMATS) as file:
            if file.width * file.height > _MAX_PIXELS:
                raise too_large
            # A camera's JPEG may be an MPO, whose other frames are only previews.
            if file.format != "MPO" and getattr(file, "is_animated", False):
                raise UserError(f"{path} has several frames. Save each as a file of its own.")
            if shape:  # JPEG decodes several times faster at a fraction of its size.
                file.draft(None, (2 * max(shape[:2]),) * 2)
            _require_known_range(file, path)
            return _flattened(PIL.ImageOps.exif_transpose(file), path)
    except UserError:
        raise
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except PIL.UnidentifiedImageError:
        raise UserError(
            f"{path} is empty, damaged or in none of the formats {', '.join(_FORMATS)}. "
            "Convert it, or leave it out."
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be read as an image: {reason}.") from None


def _require_known_range(file: PIL.ImageFile.ImageFile, path: Path) -> None:
    if file.mode == "I" and file.format == "TIFF":
        raise UserError(
            f"{path} has signed or 32-bit pixels, of no fixed range. Save it with 8 or 16 bits."
        )
    is_grey, is_deep = file.mode.startswith("I"), ";16" in str([tile.args for tile in file.tile])
    if is_grey or (is_deep and file.format != "BMP"):
        # Of colour, Pillow keeps only the high bytes.
        top = np.asarray(file).max()
        if (0 < top < 256) if is_grey else top == 0:
            raise UserError(
                f"{path} has 16-bit pixels, and none is above 255, so it would be black. If they "
                "are 8-bit values, save it with 8 bits."
            )


def _flattened(image: PIL.Image.Image, path: Path) -> PIL.Image.Image:
    """Returns the image in mode L or RGB."""
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these at 255.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise UserError(f"{path} has 32-bit pixels, of no fixed range. Save it with 8 or 16.")
        return PIL.Image.fromarray((values >> 8).astype(np.uint8))
    has_palette, is_grey = image.mode in ("P", "PA"), image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        white = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(white, image.convert("RGBA"))
    if has_palette:
        is_grey = not np.ptp(np.asarray(image.convert("RGB")), axis=2).any()
    return image.convert("L" if is_grey else "RGB")
