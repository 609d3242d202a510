"""Join the preprocessing, every draw and their averaging in one graph, and check its numbers."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.func import functional_call

from members.data.preprocessing.training_range import TrainingRange
from members.deploy.bounds import Bounds
from members.deploy.bundle import Bundle, FileOpener, read_base, read_weights
from members.deploy.predictor import WORKER_BYTES, Predictor
from members.deploy.quick import Averaging
from members.errors import InputError
from members.files import Tensors, all_loaded
from members.likelihoods import Predictive
from members.nn.models import cpu_copy, forward, state_of
from members.onnx import bounds, images, tables
from members.onnx.conversion import converted
from members.onnx.graph import Graph, Value, zeros_if

# The graph is refused unless it agrees with the predictor to this, on made-up rows. For regression
# that is relative to each output's size.
TOLERANCE, CHECKED_ROWS = 1e-4, 5
# The module that has `made_up` and `features` for each kind of input.
_INPUTS: dict[str, Any] = {"table": tables, "images": images}


def to_onnx(bundle: Bundle, open_file: FileOpener) -> bytes:
    """Return the ONNX file of a predictor whose code is trusted, after `check_exportable`."""
    form, graph = bundle.preprocessing, Graph()
    assert form
    predictor = Predictor(open_file, True, None, "cpu", bundle, WORKER_BYTES)
    given, inputs = _INPUTS[form.kind].made_up(form, CHECKED_ROWS)
    encoded = torch.from_numpy(next(form.chunks(given, CHECKED_ROWS)[0]))
    example = predictor.predict_encoded(encoded)
    expected = _expected(example, predictor)

    features, slack = _INPUTS[form.kind].features(graph, form, expected), None
    if known := form.training_range:
        ranged = converted(lambda rows: _against_training(rows, known, bundle), encoded, 0)
        features, marks, slack = graph.inlined(ranged, [features])
    found = _averaged(_every_draw(features, bundle, open_file), slack, example, bundle)
    if known and "outside_training" in expected:
        found["outside_training"] = bounds.marked_names(marks, known.names)
        if "abstain" in found:
            is_like_training = found["outside_training"].op("Equal", "")
            found["abstain"] = found["abstain"].op("Or", is_like_training.op("Not"))

    for name, like in expected.items():
        graph.output(name, found[name], like.dtype, ["rows", *like.shape[1:]])
    described = bundle.likelihood.describe()
    names = {
        key: json.dumps(described[key]) for key in ("classes", "targets") if described.get(key)
    }
    content = graph.serialised(names)
    _check(content, inputs, expected)
    return content


def _every_draw(features: Value, bundle: Bundle, open_file: FileOpener) -> Value:
    """Add the network once for each draw, and return the outputs, shaped (draws, rows, ...)."""
    graph, model = features.graph, bundle.network.build().eval()
    tensors = cpu_copy(state_of(model))
    network = converted(
        lambda inputs, *weights: _logits(model, dict(zip(tensors, weights, strict=True)), inputs),
        torch.zeros(3, *bundle.network.shape or ()),
        0,
        list(tensors.values()),
    )
    used, each = {name for node in network.graph.node for name in node.input}, []
    needed = zip(tensors.items(), network.graph.input[1:], strict=True)
    likes = {name: like for (name, like), one in needed if one.name in used}
    for weights in _draws(bundle, open_file, graph, likes):
        given = [features, *map(weights.get, tensors)]
        each.append(graph.inlined(network, given)[0].with_axis(0))
    every = graph.op("Concat", *each, axis=0).cast(np.float32)
    is_finite = every < np.float32(np.inf)
    return every + zeros_if(is_finite, "the network's outputs are not finite").cast(np.float32)


def _averaged(every: Value, slack: Value | None, example: Any, bundle: Bundle) -> dict[str, Value]:
    """Add the averaging of all draws, and return its results and any bounds by name."""
    average, has_bounds = Averaging(bundle), _has_bounds(example)

    def results(outputs: Tensor) -> list[Tensor]:
        prediction: Any = average(outputs)
        more = bounds.ingredients(prediction, bundle.likelihood) if has_bounds else []
        return [*_moments(prediction, bundle).values(), *more]

    model = converted(results, torch.zeros(bundle.draws, 3, bundle.network.outputs), 1)
    values = iter(every.graph.inlined(model, [every]))
    found = dict(zip(_moments(example, bundle), values, strict=False))
    return found | bounds.interval(list(values), slack, example) if has_bounds else found


def _has_bounds(prediction: Any) -> bool:
    return not prediction.discrete and bool(prediction.reach)


def _expected(prediction: Any, predictor: Predictor) -> dict[str, NDArray[Any]]:
    """Return what the graph is to give for a prediction, in the order of its outputs."""
    found = {name: one.numpy() for name, one in _moments(prediction, predictor.bundle).items()}
    last = {"abstain": found.pop("abstain")} if "abstain" in found else {}
    if _has_bounds(prediction):
        found |= {"lower": prediction.lower.numpy(), "upper": prediction.upper.numpy()}
    if prediction.outside is not None:
        found["outside_training"] = np.array(predictor.outside_training(prediction), object)
    return found | last


def _against_training(encoded: Tensor, known: TrainingRange, bundle: Bundle) -> list[Tensor]:
    """Return the network's inputs, the marks of the columns, and each row's slack."""
    excess = known.excess(encoded)
    return [known.filled(encoded), *(bundle.bounds or Bounds()).marks_and_slack(excess)]


def _moments(prediction: Predictive, bundle: Bundle) -> dict[str, Tensor]:
    """Return the mean and the uncertainties by name. With one draw, the epistemic one is NaN."""
    total, aleatoric, epistemic = prediction.total, prediction.aleatoric, prediction.epistemic
    epistemic = torch.full_like(total, torch.nan) if epistemic is None else epistemic
    if prediction.discrete:
        outputs = {"probabilities": prediction.mean, "total_uncertainty": total}
        outputs |= {"aleatoric_uncertainty": aleatoric, "epistemic_uncertainty": epistemic}
    else:
        outputs = {"mean": prediction.mean, "std": total.sqrt()}
        outputs |= {"aleatoric_std": aleatoric.sqrt(), "epistemic_std": epistemic.sqrt()}
    return outputs | ({"abstain": bundle.threshold.marks(prediction)} if bundle.threshold else {})


def _logits(model: nn.Module, weights: Tensors, inputs: Tensor) -> Tensor:
    return forward(lambda given: functional_call(model, weights, given), inputs.clone())


def _draws(
    bundle: Bundle, open_file: FileOpener, graph: Graph, likes: Tensors
) -> Iterator[dict[str, Value]]:
    """Add the tensors that `likes` names to the graph, and yield all of them for each draw."""

    def added(tensors: Tensors) -> dict[str, Value]:
        return {n: graph.constant(_array(tensors[n], likes[n])) for n in likes if n in tensors}

    base = added(all_loaded(read_base(open_file, bundle.base).tensors)) if bundle.base else {}
    for trunk, *draws in bundle.members:
        shared = base | added(read_weights(open_file, trunk))
        yield from (shared | added(read_weights(open_file, draw)) for draw in draws)


def _array(weight: Tensor, like: Tensor) -> NDArray[Any]:
    if like.dtype == torch.bfloat16 or like.is_complex():
        raise InputError(f"ONNX Runtime cannot compute with its {like.dtype} weights")
    return weight.to(like.dtype).numpy()


def _check(content: bytes, inputs: list[NDArray[Any]], outputs: dict[str, NDArray[Any]]) -> None:
    import onnxruntime

    expected = {name: one for name, one in outputs.items() if one.dtype.kind == "f"}
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        names = [one.name for one in session.get_inputs()[: len(inputs)]]
        found = session.run(list(expected), dict(zip(names, inputs, strict=True)))
    except Exception as error:  # Its errors have no common class.
        raise InputError(f"ONNX Runtime cannot run its graph ({error!s:.300})") from error
    scale = abs(expected["mean"]) + expected["std"] if "std" in expected else 1
    for (name, wanted), values in zip(expected.items(), found, strict=True):
        if not np.allclose(values / scale, wanted / scale, 0, TOLERANCE, equal_nan=True):
            gap = np.abs((values - wanted) / scale).max()
            raise InputError(f"its graph's '{name}' differs from PyTorch's by {gap:.2g}")
