"""Describe a predictor's requests and answers for OpenAPI, from its own columns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from members.data.preprocessing.tables import IDENTIFIER_SCHEMA
from members.likelihoods.interface import Columns
from orchestrator.serving.inputs import Reader
from orchestrator.serving.options import BODY_SECONDS, Options

Schema = dict[str, Any]
_TEXT, _NUMBER = {"type": "string"}, {"type": "number"}


def predict_operation(
    reader: Reader, names: Sequence[str], columns: Columns, options: Options
) -> Schema:
    """Describe POST /predict. `names` are an answer's identifiers, and then its `columns`."""
    items = _list_of(reader.form.schema()) | {"minItems": 1, "maxItems": reader.most_rows}
    as_json = {"schema": _object({reader.key: items}), "example": reader.example()}
    content = {"application/json": as_json} | reader.other_bodies()
    row = {name: _output(columns[name]) if name in columns else IDENTIFIER_SCHEMA for name in names}
    drift = _list_of(_object({"measure": _TEXT, "distance": _NUMBER, "p_value": _NUMBER}))
    answer = {
        "predictions": _list_of(_object(row)),
        "notes": _list_of(_TEXT),
        "model": _TEXT | {"description": "A hash of the predictor that gave this answer"},
        "drift": drift | {"type": ["array", "null"]},
    }
    errors = {
        "408": f"The body took over {BODY_SECONDS} seconds to arrive",
        "413": f"Over {options.body_bytes:,} bytes, or over {reader.most_rows:,} {reader.key}",
        "422": "A bad input, which `detail` names",
        "503": f"{options.queue:,} requests, or many large ones, are in progress; try again",
    }
    responses = {code: _response(why, {"detail": _TEXT}) for code, why in errors.items()}
    return {
        "requestBody": {"required": True, "content": content},
        "responses": {"200": _response("A prediction for each input", answer)} | responses,
    }


def _output(column: Tensor | list[str] | None) -> Schema:
    if isinstance(column, list):
        return _TEXT
    if column is None or column.is_floating_point():
        return {"type": ["number", "null"]}
    return {"type": "boolean" if column.dtype == torch.bool else "integer"}


def _object(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _response(description: str, properties: Schema) -> Schema:
    content = {"application/json": {"schema": _object(properties)}}
    return {"description": description, "content": content}
