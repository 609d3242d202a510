"""An exported predictor: stored draws, and the preprocessing that they were trained with."""

import copy
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property
from itertools import chain
from os import PathLike
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor, nn

from members.ambient import default_state, without_autocast
from members.data.preprocessing.cells import parsed
from members.data.preprocessing.columns import Unseen
from members.data.preprocessing.tables import UnseenWarning
from members.data.preprocessing.targets import encoded_targets
from members.deploy.bundle import Bundle, FileOpener, opener_at, opener_of, read_base, read_weights
from members.deploy.drift import Drift, Measures, measured
from members.deploy.fingerprint import BATCH_ERRORS, keys_of
from members.deploy.migrations import PICKLE_FORMAT, upgrade_pickle
from members.deploy.quick import QuickEnsemble
from members.deploy.recalibration import FreshRows, adapted, has_target
from members.deploy.replicas import Replicas, WeightFiles
from members.errors import InputError
from members.evaluation.calibration import Calibration
from members.inference.draws import Masked
from members.likelihoods import TaskKind
from members.likelihoods.averaging import Predictive, concatenate, mean_of
from members.likelihoods.interface import Columns
from members.memory import total_memory
from members.networks import check_name
from members.nn.devices import free_memory, is_gpu
from members.nn.inputs import as_numbers, checked_batch_size, feeding
from members.nn.models import Inputs, check_match, parameters_of, state_of, unwrap
from members.nn.precision import match_precision, without_tf32
from members.posteriors.base import Base

# Weights stay in memory up to this size, or on a GPU up to half of what is free. The rest are read
# again for each chunk of inputs. The second limit is for one of many processes on a machine.
RESIDENT_BYTES, WORKER_BYTES = total_memory() // 4, 2**29
# Inputs are preprocessed in chunks, and every draw predicts a chunk before the next is prepared.
CHUNK_ROWS, CHUNK_VALUES = 8192, 2**24
_NO_INPUTS = "there are no inputs to predict"


class Predictor:
    """A trained ensemble that predicts without Ray. Create one with `Predictor.load`.

    Threads may call it at the same time. A pickle includes the weights, so it does not need the
    folder.
    """

    def __init__(
        self,
        open_file: FileOpener,
        trust_code: bool = False,
        model: nn.Module | None = None,
        device: torch.device | str = "cpu",
        bundle: Bundle | None = None,
        resident_bytes: int | None = None,
    ) -> None:
        self.bundle = bundle or Bundle.read(open_file)
        self._open_file, self._device = open_file, torch.device(device)
        network = self.bundle.network
        if model is None and network.code and not trust_code:
            raise InputError(
                f"this predictor's network is built by the code in {network.code.path}. If you "
                "trust it, give trust_code=True, or --trust-code on the command line; or give the "
                "network as model="
            )
        default = torch.get_default_dtype()
        with default_state():
            base = read_base(open_file, self.bundle.base) if self.bundle.base else Base()
            if model is not None:
                self._model = copy.deepcopy(unwrap(model)).to(self._device)
            else:
                check_name(network.name)
                self._model = network.build(
                    device=self._device, base=None if network.code else base
                )
                if network.code:
                    network.code.check_unchanged()
                default = torch.get_default_dtype()
        # A network that was built under another default dtype may rely on it when it runs.
        uses_default = all(weight.dtype == default for weight in self._model.parameters())
        self._dtype = default if uses_default else torch.float32
        self._given = None if model is None else self._model
        self._model.eval()
        self._channels_last = model is None and network.channels_last
        on_gpu = is_gpu(self._device)
        self._room = free_memory(self._device) // 2 if on_gpu else resident_bytes or RESIDENT_BYTES
        # TF32 and the default dtype are set for the whole process, so threads then take turns.
        self._turn = threading.RLock() if on_gpu or self._dtype != torch.float32 else nullcontext()
        with default_state():
            tensors = state_of(self._model)
            trunk, branch = (read_weights(open_file, name) for name in self.bundle.members[0][:2])
            check_match(tensors, base.tensors | trunk | branch, "the network", "the predictor")
            match_precision(self._model, branch)
            base.load_into(self._model)
        own = [name for name in parameters_of(self._model) if name not in base.tensors]
        self._weights = WeightFiles(open_file, tensors, self._room)
        is_known = model is None and not network.code
        self._replicas = Replicas(self._model, self.bundle, self._weights, own, is_known)
        # Empty until the first prediction, and then [None] if the draws cannot be stacked.
        self._quick: list[QuickEnsemble | None] = []

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        *,
        trust_code: bool = False,
        model: nn.Module | None = None,
        device: torch.device | str = "cpu",
        abstain: float | None = None,
    ) -> Self:
        """Open the folder that `multiswag export` wrote.

        If its network is the user's own, give that network as `model`, which is copied, or let
        `trust_code` run the Python files in the folder. Nothing else in it is ever run.
        `abstain` is the wanted error for `abstains`, in place of any that the export set.
        """
        opener = opener_at(path)
        return cls(opener, trust_code, model, device, Bundle.read(opener).abstaining(abstain))

    def __getstate__(self) -> dict[str, Any]:
        """Hold the folder's files, so that a pickle names no class of multiswag but this one."""
        code = self.bundle.network.code
        return {
            "version": PICKLE_FORMAT,
            "files": self.weight_contents() | self.bundle.description(),
            "code_path": code and code.path,  # The code may read other files that lie beside it.
            "model": self._given,
            "device": self._device,
            "dtype": self._dtype,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. Without a `model`, the original already trusted the bundle's code."""
        state = upgrade_pickle(state)
        if state["version"] > PICKLE_FORMAT:
            raise InputError.too_new("the pickle", state["version"], PICKLE_FORMAT)
        open_file = opener_of(state["files"])
        bundle = Bundle.read(open_file).with_code(path=state["code_path"])
        Predictor.__init__(self, open_file, True, state["model"], state["device"], bundle)
        self._dtype = state["dtype"]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return a predictor that has a network of its own, and reads the same files."""
        copied, bundle = object.__new__(type(self)), copy.deepcopy(self.bundle, memo)
        Predictor.__init__(copied, self._open_file, True, self._given, self._device, bundle)
        copied._dtype = self._dtype
        return copied

    def file_content(self, name: str) -> bytes:
        """Return one of the bundle's `weight_files`. Raise if it is missing or damaged."""
        (read_base if name == self.bundle.base else read_weights)(self._open_file, name)
        return self._open_file(name).read_bytes()

    def weight_contents(self) -> dict[str, bytes]:
        return {name: self.file_content(name) for name in self.bundle.weight_files}

    @property
    def task(self) -> TaskKind:
        return self.bundle.likelihood.task

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of a prediction's last dimension. Empty for regression."""
        return list(self.bundle.likelihood.classes)

    @property
    def calibration(self) -> Calibration | None:
        """The calibration that was fitted on held-out rows, or None."""
        return self.bundle.calibration

    def predict(self, inputs: Any, *, batch_size: int | None = None) -> Any:
        """Return a `Prediction` or a `RegressionPrediction`, with a row for each input, in float64.

        A table is a DataFrame, a dict of columns or a list of dicts. Texts are such a table, or a
        list of strings. Images are paths, PIL images or pixels. Without preprocessing, `inputs` is
        what the network takes, and passes in one piece unless `batch_size` cuts it.
        """
        with self._turn, default_state(self._dtype, keep_autocast=True):
            if self.bundle.preprocessing is None:
                return self._bounded(self._average([self._as_given(inputs)], batch_size))
            chunks, unseen = self._chunks(inputs)
            for one in unseen:
                warnings.warn(one.note, UnseenWarning, stacklevel=2)
            parts = [self._encoded(chunk, batch_size) for chunk in chunks]
            return parts[0] if len(parts) == 1 else concatenate(parts)

    def update(self, inputs: Any, targets: Any, *, all_new: bool = False) -> Self:
        """Adapt the bounds, sets and abstention to the next labelled rows. Return this predictor.

        Call it for batches in time order, each after it was predicted. Coverage then holds in the
        long run under any drift. `targets` are as in the training data, with classes by name; for
        your own datasets, by index. `multiswag.export(predictor, out)` writes the result.

        Training rows would make it overconfident. So it raises if it recognises them, and bounds
        narrow only after they have once had to widen. `all_new` says that no row trained the
        model, and lets them narrow from the start.
        """
        inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
        prediction, known, excess = self.predict(inputs), self.bundle.training_range, None
        if form := self.bundle.preprocessing:
            targets = encoded_targets(self.bundle.likelihood, targets, form.missing_codes)
        if known:
            excess = torch.cat(list(map(known.excess, self._chunks(inputs)[0])))
        rows = FreshRows(prediction, targets, excess)
        with default_state(), self._replicas.lock:
            new = adapted(self.bundle, rows, all_new)
            if form and new.fingerprint:
                keys = keys_of(form.identities(inputs), targets.numpy())
                new.fingerprint.refuse_trained(keys[has_target(new, rows).numpy()], BATCH_ERRORS)
            self.bundle = new
        return self

    def predict_encoded(self, chunk: Tensor, batch_size: int | None = None) -> Predictive:
        """Predict one of the `chunks` that the input format encoded."""
        with self._turn, default_state(self._dtype, keep_autocast=True):
            return self._encoded(chunk, batch_size)

    def predict_batches(self, batches: Sequence[Inputs]) -> Predictive:
        """Predict the network's own batches, with the temperature but without bounds."""
        with self._turn, default_state(self._dtype, keep_autocast=True):
            return self._average(batches, None)

    def features(self, chunk: Tensor) -> Tensor:
        """Return what one network has made of each encoded row, before its last layer."""
        form = self.bundle.input_format
        with self._turn, default_state(self._dtype):
            batches, order = form.batches(chunk, None, self._device, self._channels_last)
            features = self._replicas.features(batches)
        return features if order is None else features[order]

    def by_member(self, inputs: Sequence[Inputs | Masked]) -> Iterator[Predictive]:
        """Yield each member's prediction for the network's own batches, without a temperature."""
        if not inputs:
            raise InputError(_NO_INPUTS)
        return self._replicas.by_member(inputs)

    def abstains(self, prediction: Predictive) -> Tensor:
        """Return whether to pass each row of a prediction to a person."""
        if self.bundle.threshold is None:
            raise InputError("give the wanted error as abstain=, to `export` or to `load`")
        return self.bundle.threshold.marks(prediction)

    def drift(self, inputs: Any) -> list[Drift]:
        """Predict the inputs, and return in what they differ from the validation rows."""
        reference, tally = self.bundle.reference, None
        if self.bundle.preprocessing is None or reference is None:
            raise InputError(
                "drift needs a predictor of a table, texts or images, which multiswag 0.7 or later "
                "exported from a run with validation rows"
            )
        with default_state(self._dtype, keep_autocast=True):
            for chunk in self._chunks(inputs)[0]:
                measures = self.drift_measures(chunk, self.predict_encoded(chunk))
                tally = reference.tally(measures).plus(tally)
        return reference.drifts(tally) if tally else []

    def drift_measures(self, chunk: Tensor, prediction: Predictive) -> Measures:
        """Return what the drift test compares, for an encoded chunk and its prediction."""
        return measured(self.bundle.input_format.drift_measures(chunk), prediction)

    def columns(self, prediction: Predictive) -> Columns:
        """Return the columns that `multiswag predict` writes. None stands for an empty one."""
        if prediction.mean.ndim > 2:
            raise InputError(
                "columns needs one prediction for each input, and this has one for each token or "
                f"position: its mean is shaped {list(prediction.mean.shape)}"
            )
        columns = prediction.columns(self.classes, self.calibration)
        if self.task == "classification" and self.bundle.bounds and len(self.classes) > 2:
            columns |= {} if self._values is None else {"mean": prediction.mean @ self._values}
        if prediction.outside is not None:
            columns["outside_training"] = self.outside_training(prediction)
        return columns | {"abstain": self.abstains(prediction)} if self.bundle.abstain else columns

    @cached_property
    def _values(self) -> Tensor | None:
        """The numbers that a table's classes stand for, if they all do."""
        values = torch.from_numpy(parsed(pd.Series(self.classes))[0])
        return values if self.bundle.training_range and values.isfinite().all() else None

    def outside_training(self, prediction: Predictive) -> list[str]:
        """Name the columns in which each row is unlike any in training, or give "" for none."""
        known, marks = self.bundle.training_range, prediction.outside
        if known is None or marks is None:
            raise InputError(
                "outside_training needs a predictor of a table, exported by multiswag 0.8 or later"
            )
        named = [""] * len(marks)
        for row, column in marks.nonzero().tolist():
            named[row] += f"{', ' if named[row] else ''}{known.names[column]}"
        return named

    def _chunks(self, inputs: Any) -> tuple[Iterator[Tensor], list[Unseen]]:
        chunks, unseen = self.bundle.input_format.chunks(inputs, chunk_rows(self.bundle))
        if (first := next(chunks, None)) is None:
            raise InputError(_NO_INPUTS)
        return map(torch.from_numpy, chain([first], chunks)), unseen

    def _encoded(self, chunk: Tensor, batch_size: int | None) -> Predictive:
        form = self.bundle.input_format
        size = checked_batch_size(batch_size) if batch_size else None
        batches, order = form.batches(chunk, size, self._device, self._channels_last)
        prediction, known = self._average(batches, size), form.training_range
        prediction = prediction if order is None else prediction[order]
        return self._bounded(prediction, known.excess(chunk) if known else None)

    def _bounded(self, prediction: Predictive, excess: Tensor | None = None) -> Predictive:
        bounds = self.bundle.bounds
        return bounds.applied(prediction, excess, self.bundle.likelihood) if bounds else prediction

    def _as_given(self, inputs: Any) -> Inputs:
        """Check the inputs of a built-in network. A user-defined network may take anything."""
        network = self.bundle.network
        if not network.takes_floats:
            return inputs
        floats = as_numbers(inputs, "inputs").float()
        if floats.shape[1:] != network.shape:
            wanted = ", ".join(map(str, ("rows", *(network.shape or ()))))
            raise InputError(f"inputs must be shaped ({wanted}); got {tuple(floats.shape)}")
        return floats

    def _average(self, parts: Sequence[Inputs], batch_size: int | None) -> Predictive:
        """Average all draws over consecutive parts of the inputs, which `batch_size` may cut."""
        if (quick := self._stacked()) and len(parts[0]) and parts[0].dtype == torch.float32:
            size = None if batch_size is None else checked_batch_size(batch_size)
            with without_autocast(), without_tf32(self._device):
                return quick.predict(parts, size)
        with ExitStack() as stack:
            batches = []
            with self._replicas.lock:  # Finding a conversion may run the network.
                for part in parts:
                    batches += stack.enter_context(feeding(self._model, [part], batch_size))
            members, bundle = self.by_member(batches), self.bundle
            return mean_of([mean_of(members)] if bundle.pooled else members, bundle.temperature)

    def _stacked(self) -> QuickEnsemble | None:
        """Return the draws stacked in memory, if the network allows that."""
        if not self._quick:
            with self._replicas.lock, without_autocast(), without_tf32(self._device):
                self._quick = self._quick or [
                    QuickEnsemble.of(self._model, self.bundle, self._weights, self._room)
                ]
        return self._quick[0]


def chunk_rows(bundle: Bundle) -> int:
    """Return the rows in a chunk, such that inputs and outputs stay within `CHUNK_VALUES`."""
    values = max(math.prod(bundle.network.shape or ()), bundle.network.outputs)
    return max(min(CHUNK_ROWS, CHUNK_VALUES // values), 1)
