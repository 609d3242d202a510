"""Describe a predictor's requests and answers for OpenAPI, from its own columns."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from members.data.preprocessing.columns import Column, Date, Numeric, TargetEncoded, Text
from members.data.preprocessing.images import ImageFormat
from members.data.preprocessing.texts import TextFormat
from members.likelihoods.interface import Columns
from orchestrator.serving.inputs import IMAGE_TYPES, Reader
from orchestrator.serving.options import BODY_SECONDS, Options

Schema = dict[str, Any]
_TEXT, _NUMBER = {"type": "string"}, {"type": "number"}
_IDENTIFIER = {"type": ["string", "number", "null"], "description": "Copied to the answer"}


def example(reader: Reader) -> dict[str, list[Any]]:
    """Return a request that the predictor accepts."""
    if isinstance(form := reader.form, ImageFormat):
        Image.new("RGB", (1, 1), "grey").save(file := io.BytesIO(), "PNG")
        return {reader.key: [base64.b64encode(file.getvalue()).decode()]}
    if isinstance(form, TextFormat):
        return {reader.key: ["A text" if len(form.names) == 1 else ["A text", "Another"]]}
    return {reader.key: [{one.name: _usual_value(one) for one in form.required.columns}]}


def predict_operation(
    reader: Reader, names: Sequence[str], columns: Columns, options: Options
) -> Schema:
    """`names` are those of an answer's row: the identifiers, and then the `columns`."""
    items = _list_of(_input(reader)) | {"minItems": 1, "maxItems": reader.most_rows}
    content = {
        "application/json": {"schema": _object({reader.key: items}), "example": example(reader)}
    }
    if isinstance(reader.form, ImageFormat):
        content |= {f"image/{kind.lower()}": {} for kind in IMAGE_TYPES}
        files = _list_of(_TEXT | {"contentMediaType": "application/octet-stream"})
        content["multipart/form-data"] = {"schema": _object({reader.key: files})}
    row = {name: _output(columns[name]) if name in columns else _IDENTIFIER for name in names}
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


def _input(reader: Reader) -> Schema:
    if isinstance(form := reader.form, ImageFormat):
        return _TEXT | {"contentEncoding": "base64"}
    if isinstance(form, TextFormat):
        pair = _list_of(_TEXT) | {"minItems": 2, "maxItems": 2}
        return (_TEXT if len(form.names) == 1 else pair) | {"title": " and ".join(form.names)}
    cells = dict.fromkeys(form.identifiers, _IDENTIFIER)
    cells |= {one.name: _cell(one) for one in form.columns}
    return _object(cells) | {"required": form.required.names}


def _cell(column: Column) -> Schema:
    if isinstance(column, Numeric):
        known = column.low is not None and column.high is not None
        seen = f"From {column.low:.6g} to {column.high:.6g} in training" if known else "A number"
        return {"type": ["number", "null"], "description": seen}
    if isinstance(column, Date):
        return {"type": ["string", "null"], "description": "A date or time, best in ISO 8601"}
    return {"type": ["string", "number", "boolean", "null"], "examples": _listed(column)}


def _listed(column: Text) -> list[str]:
    """Of very many categories, list only the commonest: an earlier predictor has rare ones too."""
    count = column.one_hot if isinstance(column, TargetEncoded) else None
    return list(filter(None, column.categories[:count]))


def _usual_value(column: Column) -> Any:
    if isinstance(column, Numeric):
        return float(column.decode(np.zeros(column.width, np.float32)))
    if isinstance(column, Date):
        return str(np.datetime64(round(column.parts["time"][0]), "D"))
    return next(iter(_listed(column)), "")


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
