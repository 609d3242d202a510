"""Build an ONNX graph from expressions. Equal constants and equal operations are added once."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from members.errors import InputError

# Version 20 added the string operators that dates need. IR version 9 goes with it.
OPSET, ML_OPSET, IR_VERSION = 20, 4, 9
ML = "ai.onnx.ml"
# A protocol buffer holds 2 GiB, and the nodes need some.
MOST_BYTES = 2_000_000_000


def check_size(weight_bytes: int) -> None:
    if weight_bytes > MOST_BYTES:
        raise InputError(
            f"its weights exceed the {MOST_BYTES / 1e9:g} GB that an ONNX file holds; "
            "lower evaluate.samples with --set, or train with a later swag.branchout"
        )


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. Arithmetic with Python's numbers is in float64."""

    graph: "Graph"
    name: str

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.op(kind, self, *others, **attributes)

    def cast(self, dtype: type) -> "Value":
        return self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def where(self, chosen: Any, otherwise: Any) -> "Value":
        return self.op("Where", chosen, otherwise)

    def with_axis(self, axis: int) -> "Value":
        return self.op("Unsqueeze", np.array([axis]))

    def at(self, index: int, axis: int = 0) -> "Value":
        return self.op("Gather", np.array(index), axis=axis)

    def words(self, count: int, ending: str, **delimiter: str) -> list["Value"]:
        """Split texts, by default at spaces. The `ending` must ensure that `count` pieces exist."""
        split = self.op("StringConcat", ending).op("StringSplit", outputs=2, **delimiter)
        return [split.at(place, axis=1) for place in range(count)]

    def floor(self) -> "Value":
        return self.op("Floor")

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.op("Div", other)

    def __floordiv__(self, other: Any) -> "Value":
        return (self / other).floor()

    def __mod__(self, other: Any) -> "Value":
        return self - self // other * other

    def __lt__(self, other: Any) -> "Value":
        return self.op("Less", other)


def zeros_if(is_valid: Value, message: str) -> Value:
    """Return zeros, or make the graph fail with `message` if any element is not valid.

    ONNX cannot raise. An index out of range does, and its error shows the node's name.
    """
    index = is_valid.op("Not").cast(np.int64)
    return is_valid.graph.op("Gather", np.zeros(1), index, name=message)


class Graph:
    def __init__(self) -> None:
        self._model = helper.make_model(
            helper.make_graph([], "multiswag", [], []),
            producer_name="multiswag",
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(ML, ML_OPSET)],
        )
        self._known: dict[object, list[str]] = {}
        self._bytes = 0

    def input(self, name: str, dtype: type, shape: Sequence[int | str]) -> Value:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return Value(self, name)

    def optional_input(self, name: str, dtype: type, default: Value) -> Value:
        """Add an input with a value for each row, which is `default` if it is not given."""
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        optional = helper.make_optional_type_proto(helper.make_tensor_type_proto(kind, ["rows"]))
        self._model.graph.input.append(helper.make_value_info(name, optional))

        def branch(operation: str, source: str) -> onnx.GraphProto:
            result = helper.make_tensor_value_info(f" {operation} {name}", kind, None)
            node = helper.make_node(operation, [source], [result.name])
            return helper.make_graph([node], operation, [], [result])

        given, absent = branch("OptionalGetElement", name), branch("Identity", default.name)
        is_given = Value(self, name).op("OptionalHasElement")
        return is_given.op("If", then_branch=given, else_branch=absent)

    def output(self, name: str, value: Value, dtype: np.dtype, shape: Sequence[int | str]) -> None:
        kind = helper.np_dtype_to_tensor_dtype(dtype)
        self._model.graph.node.append(helper.make_node("Identity", [value.name], [name]))
        self._model.graph.output.append(helper.make_tensor_value_info(name, kind, shape))

    def constant(self, value: Any) -> Value:
        if isinstance(value, Value):
            return value
        array = np.asarray(float(value) if isinstance(value, int) else value)
        tensor = numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array)
        if (key := hashlib.sha256(tensor.SerializeToString()).digest()) not in self._known:
            self._bytes += array.nbytes
            check_size(self._bytes)
            (tensor.name,) = self._named(key, 1)
            self._model.graph.initializer.append(tensor)
        return Value(self, self._known[key][0])

    def op(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Value:
        """Add an operation, and return the first of its `outputs`."""
        names = [self.constant(one).name for one in inputs]
        node = helper.make_node(kind, names, ["?"] * outputs, **attributes)
        return Value(self, self._added(node)[0])

    def inlined(self, model: onnx.ModelProto, inputs: Sequence[Any]) -> list[Value]:
        """Add another model's operations on these inputs, and return its outputs.

        What an earlier call has computed already, such as a trunk, is used again.
        """
        given = {one.name: value for one, value in zip(model.graph.input, inputs, strict=True)}
        given |= {one.name: numpy_helper.to_array(one) for one in model.graph.initializer}
        names = {"": ""}
        for node in model.graph.node:
            if node.domain or any(one.type == one.GRAPH for one in node.attribute):
                raise InputError(f"it needs the operator {node.op_type}, which cannot be repeated")
            for name in node.input:
                if name not in names:
                    names[name] = self.constant(given[name]).name
            added = helper.make_node(node.op_type, [names[n] for n in node.input], node.output)
            added.attribute.extend(node.attribute)
            names |= zip(node.output, self._added(added), strict=True)
        return [Value(self, names[one.name]) for one in model.graph.output]

    def serialised(self, metadata: Mapping[str, str]) -> bytes:
        helper.set_model_props(self._model, dict(metadata))
        return self._model.SerializeToString()

    def _added(self, node: onnx.NodeProto) -> list[str]:
        used = [bool(name) for name in node.output]
        del node.output[:]
        if (key := (node.SerializeToString(), *used)) not in self._known:
            names = self._named(key, len(used))
            names[:] = [name if is_used else "" for name, is_used in zip(names, used, strict=True)]
            node.output.extend(names)
            self._model.graph.node.append(node)
        return self._known[key]

    def _named(self, key: object, count: int) -> list[str]:
        """Name new values. They start with a space, as no input's name does."""
        self._known[key] = [f" {len(self._known)}.{at}" for at in range(count)]
        return self._known[key]
