"""The files are written here byte by byte, since Pillow cannot write most of them."""

import struct
import zlib

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from members.data.preprocessing.images import ImageFormat, as_pictures, as_shown
from members.errors import InputError


def png(levels, bits=16, transparent=None):
    def chunk(kind, content):
        checksum = struct.pack(">I", zlib.crc32(kind + content))
        return struct.pack(">I", len(content)) + kind + content + checksum

    height, width, channels = levels.shape
    colours = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    stored = levels.astype(">u2") if bits == 16 else (levels[:, ::2] << 4 | levels[:, 1::2])
    rows = b"".join(b"\0" + row.tobytes() for row in stored)
    return b"".join(
        [
            b"\x89PNG\r\n\x1a\n",
            chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colours, 0, 0, 0)),
            chunk(b"tRNS", np.array(transparent, ">u2").tobytes()) if transparent else b"",
            chunk(b"IDAT", zlib.compress(rows)),
            chunk(b"IEND", b""),
        ]
    )


def tiff(levels, order="<", deflate=False, content=None, tags=None):
    height, width, channels = levels.shape
    content = content or levels.astype(f"{order}u2").tobytes()
    content = zlib.compress(content) if deflate else content
    usual = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 273: 8, 277: channels}
    tags = usual | {262: 1 if channels == 1 else 2, 278: height, 279: len(content)} | (tags or {})
    entries = (struct.pack(f"{order}HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags))
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(content))
    return start + content + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def netpbm(levels, white=65535, plain=False):
    height, width, channels = levels.shape
    kind = (2 if plain else 5) + (channels == 3)
    content = " ".join(map(str, levels.flat)).encode() if plain else levels.astype(">u2").tobytes()
    return f"P{kind} {width} {height} {white}\n".encode() + content


def row(values, channels=1):
    """An even number of channels ends in an opaque alpha."""
    levels = np.repeat(np.array(values)[None, :, None], channels, axis=2)
    if channels % 2 == 0:
        levels[..., -1] = 65535
    return levels


@pytest.fixture(params=["path", "opened"])
def shown(request, tmp_path):
    def read(content):
        (path := tmp_path / "image").write_bytes(content)
        if request.param == "path":
            return np.asarray(as_shown(path).convert("RGB"))[0, :, 0].tolist()
        with Image.open(path) as image:
            return np.asarray(as_shown(image).convert("RGB"))[0, :, 0].tolist()

    return read


DEEP = [
    *((png, channels, {}) for channels in (1, 2, 3, 4)),
    *(
        (tiff, channels, {"order": order, "deflate": deflate})
        for channels in (1, 3, 4)
        for order in "<>"
        for deflate in (False, True)
    ),
    *((netpbm, channels, {"plain": plain}) for channels in (1, 3) for plain in (False, True)),
]


@pytest.mark.parametrize(("write", "channels", "options"), DEEP)
def test_16_bits_are_read_if_they_span_their_range_and_refused_if_not(
    shown, write, channels, options
):
    assert shown(write(row([0, 0x4020, 65535], channels), **options)) == [0, 64, 255]
    assert shown(write(row([0, 0], channels), **options)) == [0, 0]
    for highest in (255, 4095):
        with pytest.raises(InputError, match=r"range of .*image is unclear"):
            shown(write(row([0, highest], channels), **options))


@pytest.mark.parametrize("deflate", [False, True])
def test_white_is_zero_in_a_tiff_that_says_so(shown, deflate):
    content = tiff(row([0, 0x4040, 65535]), deflate=deflate, tags={262: 0})
    assert shown(content) == [255, 191, 0]


@pytest.mark.parametrize("white", [1000, 1023, 4095])
def test_a_pgm_is_scaled_by_the_white_that_it_states(shown, white):
    assert shown(netpbm(row([0, white // 5, white]), white)) == pytest.approx([0, 51, 255], abs=1)
    assert shown(netpbm(row([white // 50]), white)) == pytest.approx([5], abs=1)


def test_a_tiff_of_12_bits_is_scaled_by_them(shown):
    content = tiff(row([0, 0]), content=bytes.fromhex("400fff") + bytes(1), tags={258: 12})
    assert shown(content) == [64, 255]


@pytest.mark.parametrize("channels", [1, 3])
def test_only_the_transparent_16_bit_colour_turns_white(shown, channels):
    content = png(row([0x1020, 0x1021, 0x2000], channels), transparent=[0x1020] * channels)
    assert shown(content) == [255, 16, 32]


def test_the_transparent_grey_of_4_bits_turns_white(shown):
    assert shown(png(row([1, 2]).astype(np.uint8), bits=4, transparent=[2])) == [17, 255]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tiff(row([0, 65535], 3), tags={284: 2}), "16-bit colours in separate planes"),
        (tiff(row([0, 0]), content=b"\x80\x7f", tags={258: 8, 339: 2}), "negative pixels"),
    ],
    ids=["planes", "signed"],
)
def test_a_tiff_that_pillow_would_garble_is_refused(shown, content, message):
    with pytest.raises(InputError, match=message):
        shown(content)


@pytest.mark.parametrize(
    ("mode", "white"), [("1", 1), ("CMYK", (0, 0, 0, 0)), ("La", (0, 0)), ("LAB", (255, 128, 128))]
)
@pytest.mark.parametrize("channels", [1, 3])
def test_white_is_white_in_every_mode(mode, white, channels):
    assert ImageFormat(2, channels).pixels([Image.new(mode, (2, 2), white)]).min() >= 254


def test_an_opened_image_that_is_cut_short_is_named(tmp_path):
    (path := tmp_path / "cut.png").write_bytes(png(row(range(0, 65535, 99)))[:-200])
    with Image.open(path) as image, pytest.raises(InputError, match=r"cut\.png cannot be read"):
        as_shown(image)


def test_a_thin_strip_is_not_scaled_up_without_limit():
    with pytest.raises(InputError, match="from 1×5000 to 256×1280000, and the limit is"):
        ImageFormat(224, crop=0.875).pixels([Image.new("L", (1, 5000))])


@pytest.mark.parametrize(
    ("inputs", "given"),
    [
        (None, "NoneType"),
        (b"\x89PNG", "bytes"),
        (pd.DataFrame({"file": ["a.png"]}), "DataFrame"),
        (np.zeros(64), r"float64 shaped \[64\]"),
        (np.zeros((0, 8, 3)), r"float64 shaped \[0, 8, 3\]"),
        (np.zeros((8, 8)).tolist(), r"float64 shaped \[8\]"),
        (np.zeros((8, 8, 3)).tolist(), r"float64 shaped \[8, 3\]"),
        ([[[0.0], [0.0, 0.0]]], "a list that makes no array"),
        (torch.zeros(8, 9, 3), r"float32 shaped \[8, 9, 3\]"),
        (np.full((8, 8, 3), 200.0), ".* from 200 to 200"),
    ],
)
def test_what_is_no_image_is_refused_as_it_was_given(inputs, given):
    with pytest.raises(InputError, match=f"an image is a path.*got {given}"):
        as_pictures(inputs)


def test_any_tensor_of_floats_and_an_array_of_paths_are_images():
    for tensor in (torch.ones(2, 2, requires_grad=True), torch.ones(1, 2, 2).bfloat16()):
        assert np.asarray(*as_pictures(tensor)).tolist() == [[255, 255], [255, 255]]
    for kind in (str, object):
        assert as_pictures(np.array(["a.png", "b.png"], kind)) == ["a.png", "b.png"]
