"""Write a predictor as one ONNX graph. Its modules need the `onnx` extra, and this one does not."""

import os

from members.deploy.bundle import Preprocessing
from members.errors import InputError, import_extra

MODEL_FILE = "model.onnx"


def check_exportable(form: Preprocessing) -> None:
    """Raise for what is known to fail before any weight is drawn."""
    if form is None:
        raise InputError(
            "only your own code can prepare the inputs of your own datasets, so the graph would "
            "lack its preprocessing; export it without --format"
        )
    if form.why_not_onnx:
        raise InputError(form.why_not_onnx)
    # Unless this is set before its import, onnxruntime sends reports to its maker.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for package in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(package, "onnx")
