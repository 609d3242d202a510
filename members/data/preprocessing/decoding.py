"""Decode image files of any bit depth and colour mode as a viewer shows them."""

import os
import sys
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile

from members.errors import InputError

Picture = Image.Image | str | os.PathLike[str]

# Modes that Pillow converts to one other mode only.
_PLAIN_MODES = {"La": "LA", "RGBa": "RGBA", "LAB": "RGB"}
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# Values of TIFF tags.
_WHITE_IS_ZERO, _SIGNED, _SEPARATE_PLANES = 0, 2, 2


def as_shown(picture: Picture) -> Image.Image:
    """Open an image upright, with 8 bits a channel and with transparent areas on white."""
    given = isinstance(picture, Image.Image)
    path = getattr(picture, "filename", "") if given else picture
    name = f"the image {path}" if path else "an image"
    try:
        with ExitStack() as stack:
            if not isinstance(picture, Image.Image):
                picture = stack.enter_context(Image.open(picture))
            return _on_white(_eight_bits(picture, name))
    except InputError:
        raise
    except Exception as error:  # Pillow's decoders raise errors of many types for a damaged file.
        cause = str(error) or type(error).__name__
        raise InputError(f"{name} cannot be read ({cause})") from error


def has_several_frames(path: str) -> bool:
    """Whether a file is animated or has several pages. `as_shown` reads only the first."""
    try:
        with Image.open(path) as file:
            return bool(getattr(file, "is_animated", False))
    except Exception:  # `as_shown` reports a damaged file.
        return False


def _eight_bits(file: Image.Image, name: str) -> Image.Image:
    # Pillow forgets how the file is stored once it has decoded it.
    tags, stored_as = dict(getattr(file, "tag_v2", {})), _decoder_arguments(file)
    bits = max(tags.get(Tag.BitsPerSample, [0]))
    coloured = len(file.getbands()) > 1
    in_planes = tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES
    if bits == 16 and coloured and in_planes and file.info.get("compression") == "raw":
        raise InputError(
            f"{name} has 16-bit colours in separate planes, which cannot be read; save it as PNG, "
            "or as TIFF with interleaved colours"
        )
    deep_colour = coloured and file.format in ("PNG", "TIFF") and ";16" in str(stored_as[0])
    low_bytes = _low_bytes(file) if deep_colour else None
    image = ImageOps.exif_transpose(file)
    # A PGM or PPM states its white level, unless that is just the most that 16 bits hold.
    stated_range = file.format == "PPM" and stored_as[-1] not in ("I;16B", 65535)

    if image.mode.startswith("I;16") or (image.mode == "I" and file.format == "PPM"):
        levels = np.asarray(image).astype(np.uint16) << (4 if bits == 12 else 0)
        if not stated_range and bits != 12:
            _check_span(levels, name)
        inverted = tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
        return _high_bytes(~levels if inverted else levels, image.info.get("transparency"))
    if image.mode in ("I", "F"):
        raise _unclear_range(name, np.asarray(image).max())
    if _SIGNED in tags.get(Tag.SampleFormat, ()) and np.asarray(image).max() > 127:
        raise InputError(f"{name} has negative pixels; save the images with 8 unsigned bits")
    if low_bytes is not None:
        levels = np.asarray(image).astype(np.uint16) << 8 | low_bytes
        _check_span(levels if image.mode == "CMYK" else levels[..., :3], name)
        if "transparency" in image.info:
            return _high_bytes(levels, image.info["transparency"])
    elif file.format == "PPM" and not stated_range:
        # Pillow has rounded these levels, and 4095 to 16, which must stay below the bound.
        _check_span(np.asarray(image).astype(np.uint16) * 255, name)
    elif stored_as[0] in ("L;2", "L;4") and "transparency" in image.info:
        # Pillow stretches such pixels to 8 bits, but not the grey that is transparent.
        white = 2 ** int(stored_as[0][-1]) - 1
        image.info["transparency"] = (image.info["transparency"] & white) * 255 // white
    return image


def _decoder_arguments(file: Image.Image) -> tuple[Any, ...]:
    """Return the arguments of Pillow's decoder: first its raw mode, such as `RGB;16B`, or None."""
    arguments = file.tile[0].args if isinstance(file, ImageFile) and file.tile else None
    return arguments if isinstance(arguments, tuple) and arguments else (arguments,)


def _low_bytes(file: Any) -> NDArray[np.uint8]:
    """Decode the low bytes of 16-bit colours, which Pillow drops, by swapping the byte order."""
    raw_mode, *rest = _decoder_arguments(file)
    grey_alpha = raw_mode == "LA;16B"
    swapped = "RGBA" if grey_alpha else raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]]
    again: Any = Image.open(file.fp)
    again.seek(file.tell())
    again.tile = [tile._replace(args=(swapped, *rest) if rest else swapped) for tile in again.tile]
    found = np.asarray(ImageOps.exif_transpose(again))
    return found[..., [1, 1, 1, 3]] if grey_alpha else found


def _check_span(levels: NDArray[Any], name: str) -> None:
    # Scanners often fill only the low bits, and how many cannot be told from one image.
    if 0 < levels.max() < 2**12:
        raise _unclear_range(name, levels.max())


def _unclear_range(name: str, highest: Any) -> InputError:
    return InputError(
        f"the range of {name} is unclear (its pixels reach {highest:g}); save the images with 8 "
        "bits, or as PNG or TIFF that spans all of 16 bits"
    )


def _high_bytes(levels: NDArray[Any], transparent: int | tuple[int, ...] | None) -> Image.Image:
    """Reduce 16-bit levels to 8 bits. A PNG's `transparent` colour becomes white."""
    pixels = (levels >> 8).astype(np.uint8)
    if transparent is not None:
        pixels[(np.atleast_3d(levels) == transparent).all(axis=-1)] = 255
    return Image.fromarray(pixels)


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode in _PLAIN_MODES:
        image = image.convert(_PLAIN_MODES[image.mode])
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
