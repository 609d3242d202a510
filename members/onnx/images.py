"""An image's preprocessing as ONNX operations, which resize it to the same pixels as Pillow."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import PIL
from numpy.typing import NDArray

from members.data.preprocessing.images import ImageFormat
from members.onnx.graph import Graph, Value

INPUT = "pixels"
# Pillow resamples 8-bit pixels with weights that are multiples of one over this.
_WEIGHT_STEPS = 2**22


def made_up(form: ImageFormat, rows: int) -> tuple[Any, list[NDArray[Any]]]:
    """Return random images that need resizing: as a predictor takes them, and as the graph does."""
    shape = rows, form.size + 7, form.size + 2, form.channels
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    return pixels, [pixels]


def features(graph: Graph, form: ImageFormat, outputs: Collection[str] = ()) -> Value:
    """Add the input, and return what the network takes, with the channels first."""
    pixels = graph.input(INPUT, np.uint8, ["rows", "height", "width", form.channels])
    height, width = (pixels.op("Shape").at(axis).cast(np.float64) for axis in (1, 2))
    shorter = height.op("Min", width)
    images = pixels.op("Transpose", perm=[0, 3, 1, 2]).cast(np.float64)
    (across, new_width), (down, new_height) = (_weights(form, n, shorter) for n in (width, height))
    down = down.op("Transpose")
    resized = _rounded(down.op("MatMul", _rounded(images.op("MatMul", across))))
    if int(PIL.__version__.partition(".")[0]) >= 13:
        # It resizes the height first if that loses over twice as many pixels as the width.
        is_tall = ((width - new_width) * 2).op("Max", 0) < height - new_height
        other = _rounded(_rounded(down.op("MatMul", images)).op("MatMul", across))
        resized = is_tall.where(other, resized)
    mean, std = np.array([form.mean, form.std], np.float32)[..., None, None]
    return (resized.cast(np.float32) - mean) / std


def _rounded(pixels: Value) -> Value:
    return (pixels + 0.5).floor().op("Clip", 0, 255)


def _weights(form: ImageFormat, side: Value, shorter: Value) -> tuple[Value, Value]:
    """Return the matrix that crops and resizes one side, and the length that Pillow resizes to."""
    graph = side.graph
    places = graph.constant(np.arange(form.size) + 0.5)
    if form.crop == 1:
        resized, step = graph.constant(form.size), shorter / form.size
        centres = (side - shorter) / 2 + places * step
    else:
        resized = side * form.short_side // shorter
        step = side / resized
        centres = (places + ((resized - form.size) / 2).op("Round")) * step
    old = graph.op("Range", 0, side, 1).with_axis(1) + 0.5
    weights = _KERNELS[form.resample](((old - centres) / step.op("Max", 1)).op("Abs"))
    shares = weights / weights.op("ReduceSum", np.array([0]))
    return (shares * _WEIGHT_STEPS).op("Round") / _WEIGHT_STEPS, resized


def _bicubic(x: Value) -> Value:
    near, far = (x * 1.5 - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return (x < 1).where(near, (x < 2).where(far, 0))


def _lanczos(x: Value) -> Value:
    angle = (x * math.pi).op("Max", 1e-9)
    return (x < 3).where(angle.op("Sin") * (angle / 3).op("Sin") * 3 / (angle * angle), 0)


_KERNELS: dict[str, Callable[[Value], Value]] = {
    "bilinear": lambda x: (x * -1 + 1).op("Max", 0),
    "bicubic": _bicubic,
    "lanczos": _lanczos,
}
