"""An exported predictor: stored draws, and the preprocessing that they were trained with."""

import copy
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor, nn

from members.ambient import default_state, without_autocast
from members.data.images import normalised
from members.data.preprocessing.cells import parsed
from members.data.preprocessing.columns import Unseen
from members.data.preprocessing.frames import as_pandas
from members.data.preprocessing.images import ImageFormat, as_pictures
from members.data.preprocessing.tables import TableFormat, UnseenWarning
from members.data.preprocessing.texts import TextFormat, lengths_of, similar_lengths, text_inputs
from members.deploy.bundle import MANIFEST, Bundle, FileOpener, read_base, read_weights
from members.deploy.drift import Drift, measured, of_encoded
from members.deploy.quick import QuickEnsemble
from members.deploy.replicas import Replicas
from members.deploy.weights import Weights
from members.errors import InputError
from members.evaluation.calibration import Calibration
from members.files import FileInMemory
from members.inference.draws import Masked
from members.likelihoods import Task
from members.likelihoods.averaging import Predictive, concatenate, mean_of
from members.likelihoods.interface import Columns
from members.memory import total_memory
from members.networks import check_name
from members.nn.devices import free_memory, is_gpu
from members.nn.inputs import as_numbers, checked_batch_size, feeding
from members.nn.models import (
    Inputs,
    check_match,
    parameters_of,
    state_of,
    unwrap,
)
from members.nn.precision import match_precision, without_tf32
from members.posteriors.base import Base

# Weights stay in memory up to this size, or on a GPU up to half of what is free. The rest are read
# again for each chunk of inputs. The second limit is for one of many processes on a machine.
RESIDENT_BYTES, WORKER_BYTES = total_memory() // 4, 2**29
# Inputs are preprocessed in chunks, and every draw predicts a chunk before the next is prepared.
CHUNK_ROWS, CHUNK_VALUES = 8192, 2**24
TABLE_BATCH, IMAGE_BATCH, TEXT_BATCH = 2048, 32, 32
# On a CPU, one more batch of texts costs about as much as this many tokens of padding.
SPARE_TOKENS = 32
# On a GPU, batches of small images grow to this many pixel values.
GPU_BATCH_VALUES = 2**20
_FileInMemory = FileInMemory  # Earlier pickles of a predictor name it so.


class Predictor:
    """A trained ensemble that predicts without Ray. Create one with `Predictor.load`.

    Threads may call it at the same time. A pickle includes the weights, so it does not need the
    folder.
    """

    def __init__(
        self,
        shelf: FileOpener,
        trust_code: bool = False,
        model: nn.Module | None = None,
        device: torch.device | str = "cpu",
        bundle: Bundle | None = None,
        resident_bytes: int | None = None,
    ) -> None:
        self.bundle = bundle or Bundle.read(shelf)
        self._open_file, self._device = shelf, torch.device(device)
        network = self.bundle.network
        if model is None and network.code and not trust_code:
            raise InputError(
                f"this predictor's network is built by the code in {network.code.path}. If you "
                "trust it, give trust_code=True, or --trust-code on the command line; or give the "
                "network as model="
            )
        default = torch.get_default_dtype()
        with default_state():
            base = read_base(shelf, self.bundle.base) if self.bundle.base else Base()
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
        self._given = model is not None
        self._model.eval()
        self._channels_last = model is None and network.channels_last
        on_gpu = is_gpu(self._device)
        self._room = free_memory(self._device) // 2 if on_gpu else resident_bytes or RESIDENT_BYTES
        # TF32 and the default dtype are set for the whole process, so threads then take turns.
        self._turn = threading.RLock() if on_gpu or self._dtype != torch.float32 else nullcontext()
        with default_state():
            tensors = state_of(self._model)
            trunk, branch = (read_weights(shelf, name) for name in self.bundle.members[0][:2])
            check_match(tensors, base.tensors | trunk | branch, "the network", "the predictor")
            match_precision(self._model, branch)
            base.load_into(self._model)
        own = [name for name in parameters_of(self._model) if name not in base.tensors]
        self._weights = Weights(shelf, tensors, self._room)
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
        return self._state() | {"shelf": files_in_memory(self.bundle, self._open_file)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. Without a `model`, the original already trusted the bundle's code."""
        model, bundle = state["model"], state["bundle"]
        Predictor.__init__(self, state["shelf"], model is None, model, state["device"], bundle)
        self._dtype = state["dtype"]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy has a network of its own, and reads the same files."""
        copied = object.__new__(type(self))
        copied.__setstate__(self._state() | {"bundle": copy.deepcopy(self.bundle, memo)})
        return copied

    def _state(self) -> dict[str, Any]:
        return {
            "shelf": self._open_file,
            "bundle": self.bundle,
            "model": self._model if self._given else None,
            "device": self._device,
            "dtype": self._dtype,
        }

    def file_content(self, name: str) -> bytes:
        """Return one of the bundle's `weight_files`."""
        return self._open_file(name).read_bytes()

    @property
    def task(self) -> Task:
        return self.bundle.likelihood.task

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of a prediction's last dimension. Empty for regression."""
        return list(self.bundle.likelihood.classes)

    @property
    def calibration(self) -> Calibration | None:
        """Fitted on the run's validation rows. None if it had none, and for format 1."""
        return self.bundle.calibration

    def predict(self, inputs: Any, *, batch_size: int | None = None) -> Any:
        """A `Prediction` or a `RegressionPrediction`, with a row for each input, in float64.

        A table is a DataFrame, a dict of columns or a list of dicts. Texts are such a table, or a
        list of strings. Images are paths, PIL images or pixels. Without preprocessing, `inputs` is
        what the network takes, and passes in one piece unless `batch_size` cuts it.
        """
        with self._turn, default_state(self._dtype, keep_autocast=True):
            if self.bundle.preprocessing is None:
                return self._bounded(self._average(self._as_given(inputs), batch_size))
            chunks, unseen = self._chunks(self.bundle.preprocessing, inputs)
            for one in unseen:
                warnings.warn(one.note, UnseenWarning, stacklevel=2)
            parts = [self._encoded(chunk, batch_size) for chunk in chunks]
            return parts[0] if len(parts) == 1 else concatenate(parts)

    def abstains(self, prediction: Predictive) -> Tensor:
        """Return whether to pass each row of a prediction to a person."""
        if self.bundle.threshold is None:
            raise InputError("give the wanted error as abstain=, to `export` or to `load`")
        return self.bundle.threshold.marks(prediction)

    def drift(self, inputs: Any) -> list[Drift]:
        """Predict the inputs, and return in what they differ from the validation rows."""
        form, reference, tally = self.bundle.preprocessing, self.bundle.reference, None
        if form is None or reference is None:
            raise InputError(
                "drift needs a predictor of a table, texts or images, which multiswag 0.7 or later "
                "exported from a run with validation rows"
            )
        with default_state(self._dtype, keep_autocast=True):
            for chunk in self._chunks(form, inputs)[0]:
                measures = measured(of_encoded(form, chunk), self.predict_encoded(chunk))
                tally = reference.tally(measures).plus(tally)
        return reference.drifts(tally) if tally else []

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

    def _chunks(
        self, form: TableFormat | ImageFormat, inputs: Any
    ) -> tuple[Iterator[Tensor], list[Unseen]]:
        size = chunk_rows(self.bundle)
        if isinstance(form, ImageFormat):
            return map(torch.from_numpy, _pixel_chunks(form, inputs, size)), []
        inputs = as_pandas(inputs)
        if few := _is_within(inputs, size) and form.encode_few(inputs):
            return iter([torch.from_numpy(few[0])]), few[1]
        frame = form.matched(inputs)
        encoded = map(form.encode, _cut(frame.iloc, len(frame), size))
        return map(torch.from_numpy, encoded), form.unseen(frame)

    def predict_encoded(self, chunk: Tensor, batch_size: int | None = None) -> Predictive:
        """Predict a chunk that the preprocessing's `encode` or `pixels` returned."""
        with self._turn, default_state(self._dtype, keep_autocast=True):
            return self._encoded(chunk, batch_size)

    def _encoded(self, chunk: Tensor, batch_size: int | None) -> Predictive:
        if known := self.bundle.training_range:
            prediction = self._average(known.filled(chunk), batch_size or TABLE_BATCH)
            return self._bounded(prediction, known.excess(chunk))
        form = self.bundle.preprocessing
        if isinstance(form, TextFormat):
            size = checked_batch_size(batch_size or TEXT_BATCH)
            return self._bounded(self._average_texts(chunk, size))
        assert isinstance(form, ImageFormat)
        mean, std = torch.tensor([form.mean, form.std], device=self._device)
        pixels = chunk.to(self._device).permute(0, 3, 1, 2)
        floats = normalised(pixels, mean, std, self._channels_last)
        rows = GPU_BATCH_VALUES // form.image_bytes if is_gpu(self._device) else 0
        return self._bounded(self._average(floats, batch_size or max(rows, IMAGE_BATCH)))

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

    def _average(self, inputs: Inputs, batch_size: int | None) -> Predictive:
        if (
            self.bundle.takes_floats
            and len(inputs)
            and inputs.dtype == torch.float32
            and (quick := self._stacked())
        ):
            size = TABLE_BATCH if batch_size is None else checked_batch_size(batch_size)
            with without_autocast(), without_tf32(self._device):
                return quick.predict(inputs, size)
        with ExitStack() as stack:
            with self._replicas.lock:  # Finding a conversion may run the network.
                batches = stack.enter_context(feeding(self._model, inputs, batch_size))
            return self._mixture(batches)

    def _stacked(self) -> QuickEnsemble | None:
        if not self._quick:
            with self._replicas.lock, without_autocast(), without_tf32(self._device):
                self._quick = self._quick or [
                    QuickEnsemble.of(self._model, self.bundle, self._weights, self._room)
                ]
        return self._quick[0]

    def _average_texts(self, tokens: Tensor, batch_size: int) -> Predictive:
        """Predict in order of length, so that a batch needs little padding."""
        lengths, order = lengths_of(tokens).sort(stable=True)
        spare = math.inf if is_gpu(self._device) else SPARE_TOKENS
        groups = tokens[order].split(similar_lengths(lengths.tolist(), batch_size, spare))
        with without_autocast():
            return self._mixture(list(map(text_inputs, groups)))[order.argsort()]

    def _mixture(self, batches: Sequence[Inputs]) -> Predictive:
        members, bundle = self.by_member(batches), self.bundle
        return mean_of([mean_of(members)] if bundle.pooled else members, bundle.temperature)

    def by_member(self, inputs: Sequence[Inputs | Masked]) -> Iterator[Predictive]:
        """Yield each member's prediction for preprocessed batches, without a temperature."""
        if not inputs:
            raise InputError("there are no inputs to predict")
        return self._replicas.by_member(inputs)


def files_in_memory(bundle: Bundle, open_file: FileOpener) -> FileOpener:
    """Read the weight files, and return a `FileOpener` that can be pickled with them."""
    files = {}
    for name in bundle.weight_files:
        # Reading raises a clear error for a missing or damaged file.
        (read_base if name == bundle.base else read_weights)(open_file, name)
        files[name] = FileInMemory(name, open_file(name).read_bytes())
    return files.__getitem__


def opener_at(path: str | PathLike[str]) -> FileOpener:
    """Return the `FileOpener` of a predictor's folder."""
    folder = Path(path).absolute()
    if not (folder / MANIFEST).is_file():
        run = ": it is a run, which `multiswag export` makes one from"
        why = run if (folder / "run.json").is_file() else f": it has no {MANIFEST}"
        raise InputError(f"{path} is not a predictor{why}")
    return folder.joinpath


def chunk_rows(bundle: Bundle) -> int:
    """Return the rows in a chunk, such that inputs and outputs stay within `CHUNK_VALUES`."""
    values = max(math.prod(bundle.network.shape or ()), bundle.network.outputs)
    return max(min(CHUNK_ROWS, CHUNK_VALUES // values), 1)


def _pixel_chunks(form: ImageFormat, inputs: Any, size: int) -> Iterator[Any]:
    if (fitted := form.as_fitted(inputs)) is not None:
        return (chunk.copy() for chunk in _cut(fitted, len(fitted), size))
    pictures = as_pictures(inputs)
    return map(form.pixels, _cut(pictures, len(pictures), size))


def _is_within(inputs: Any, size: int) -> bool:
    return not isinstance(inputs, list) or len(inputs) <= size


def _cut(rows: Any, count: int, size: int) -> Iterator[Any]:
    if not count:
        raise InputError("there are no inputs to predict")
    return (rows[at : at + size] for at in range(0, count, size))
