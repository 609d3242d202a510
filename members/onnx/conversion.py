"""Convert PyTorch functions to ONNX models, for any number of rows."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx
import torch
from onnxscript import opset20 as op
from torch import Tensor, nn

from members.errors import InputError, first_line
from members.onnx.graph import OPSET


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._call = lambda *tensors: function(*tensors)

    def forward(self, first: Tensor, others: list[Tensor]) -> Any:
        return self._call(first, *others)


def converted(
    function: Callable[..., Any], first: Tensor, row_axis: int, others: Sequence[Tensor] = ()
) -> onnx.ModelProto:
    """Convert a function to a model with the same inputs, of which only the `first` has rows."""
    shapes = ({row_axis: torch.export.Dim.DYNAMIC}, [None] * len(others))
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(
                _Function(function).eval(),
                (first, list(others)),
                dynamo=True,
                dynamic_shapes=shapes,
                opset_version=OPSET,
                custom_translation_table={
                    torch.ops.aten.softplus.default: _softplus,
                    torch.ops.aten.special_entr.default: _entr,
                    torch.ops.aten.matmul.default: _matmul,
                    torch.ops.aten.mv.default: _mv,
                },
                verbose=False,
            )
    except Exception as error:  # The exporter, and a user's network, can raise anything.
        raise InputError(f"PyTorch cannot convert it ({_cause(error)})") from error
    assert program
    return program.model_proto


# PyTorch 2.9 uses a translation only if its parameters are named as those of the operator.
def _softplus(self: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """Compute softplus in float64. ONNX Runtime has it only in float32."""
    one, rate = (op.CastLike(op.Constant(value_float=float(n)), self) for n in (1, beta))
    scaled = op.Mul(self, rate)
    tail = op.Log(op.Add(one, op.Exp(op.Neg(op.Abs(scaled)))))
    return op.Div(op.Add(op.Max(scaled, op.Sub(one, one)), tail), rate)


def _entr(self: Any) -> Any:
    """Return −p log p, and 0 at 0. PyTorch 2.9 fails to convert its own decomposition of it."""
    return op.Where(op.Greater(self, op.Sub(self, self)), op.Neg(op.Mul(self, op.Log(self))), self)


def _matmul(self: Any, other: Any) -> Any:
    return op.MatMul(self, other) if len(other.shape) > 1 else _mv(self, other)


def _mv(self: Any, vec: Any) -> Any:
    """Multiply by a vector without `MatMul`, which ONNX Runtime 1.32 fuses wrongly with `.T`."""
    return op.ReduceSum(op.Mul(self, vec), op.Constant(value_ints=[-1]), keepdims=0)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {first_line(error):.200}"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide what the exporter logs, warns and prints about its own workings."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
