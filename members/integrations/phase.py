"""The SWAG phase of a training loop that belongs to a framework: all that the callbacks share."""

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from members.errors import InputError, whole_number
from members.files import FileInMemory
from members.nn.models import Inputs, unwrap
from members.posteriors.posterior import Posterior
from members.posteriors.swag import SWAG

STATE_VERSION = 1
# The default rate's share of the peak. As in a run, where swag.lr is half of train.lr.
DEFAULT_SHARE = 0.5
# Keeps a start of 0.7 from missing step 7 of 10 by rounding.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class CallbackSettings:
    start: float
    lr: float | None
    snapshot_every: int | None
    rank: int
    branchout: str | None
    module: str | None
    store_frozen: bool

    @property
    def by_epoch(self) -> bool:
        """Whether `start` is a number of epochs, and not a fraction of training."""
        return isinstance(self.start, int)


class PhaseCallback:
    """Begins the SWAG phase, and takes its snapshots. A subclass passes on its framework's events.

    `start` is the number of epochs before the SWAG phase or, as a float below 1, the fraction of
    training. `lr` is the constant rate, by default half the highest rate before the phase; other
    parameter groups keep their ratios to the fastest. `snapshot_every` counts optimiser steps, and
    None takes a snapshot at each epoch's end. `module` names the submodule to collect, if not the
    whole model. The other arguments are `SWAG`'s.
    """

    _is_attached = False

    def __init__(
        self,
        start: float = 0.75,
        *,
        lr: float | None = None,
        snapshot_every: int | None = None,
        rank: int = 20,
        branchout: str | None = None,
        module: str | None = None,
        store_frozen: bool = False,
        example_inputs: Inputs = None,
    ) -> None:
        if not (_is_number(start) and start >= 0 and (isinstance(start, Integral) or start < 1)):
            raise InputError(
                "start must be a whole number of epochs, such as 8, or a fraction of training "
                f"below 1, such as 0.75; got {start!r}"
            )
        if lr is not None and not (_is_number(lr) and 0 < lr < math.inf):
            raise InputError(f"lr must be a number above 0; got {lr!r}")
        if not isinstance(module, str | None):
            raise InputError(
                f"module must be a submodule's name, such as 'net'; got a {type(module).__name__}"
            )
        # Plain Python numbers, since NumPy's would keep a checkpoint from loading safely.
        self._settings = CallbackSettings(
            int(start) if isinstance(start, Integral) else float(start),
            None if lr is None else float(lr),
            None if snapshot_every is None else whole_number(snapshot_every, "snapshot_every", 1),
            whole_number(rank, "rank", 0),
            branchout,
            module,
            bool(store_frozen),
        )
        self._example_inputs = example_inputs

    @property
    def snapshots(self) -> int:
        return self._swag.snapshots if self._is_attached else 0

    def posterior(self) -> Posterior:
        """Return the Gaussian fitted to the snapshots so far."""
        self._check_begun()
        if self.snapshots < 2:
            raise InputError(
                "a posterior needs at least 2 snapshots, and training ended with "
                f"{self.snapshots}, {self._steps} steps into the SWAG phase: lower start "
                "or snapshot_every, or keep early stopping from ending the phase"
            )
        return self._swag.posterior()

    def start_posterior(self) -> Posterior:
        """Return the weights with which the SWAG phase began, as a member of a deep ensemble."""
        self._check_begun()
        content = self._start_file.numpy().tobytes()
        return Posterior.load(FileInMemory("the SWAG phase's starting weights", content))

    def _check_begun(self) -> None:
        if not self._is_attached:
            raise InputError("this SWAGCallback has not run: give it to a Trainer, and train first")
        if not self._has_begun:
            raise InputError(
                f"training ended before the SWAG phase began at start={self._settings.start}: "
                "lower start, train for longer, or turn early stopping off"
            )

    @property
    def _has_begun(self) -> bool:
        return bool(len(self._start_file))

    def _attach(self, model: nn.Module, example_inputs: Inputs) -> None:
        """Start to follow the training of a model, and forget any earlier training."""
        for name, weight in model.named_parameters():
            # The marks of FSDP2 and tensor parallelism, of FSDP, and of DeepSpeed's stage 3.
            if any(hasattr(weight, mark) for mark in ("device_mesh", "_fsdp_flattened", "ds_id")):
                raise sharding_error(f"the parallelism applied to '{name}'")
        self._model = _submodule(model, self._settings.module)
        self._swag = SWAG(
            self._model,
            self._settings.rank,
            self._settings.branchout,
            example_inputs=example_inputs,
            store_frozen=self._settings.store_frozen,
        )
        # Optimiser steps taken in the phase, and whether it has trained since an epoch last ended.
        self._steps, self._within_epoch = 0, False
        self._rates = HeldRates()
        # The bytes of the starting weights' posterior: as a tensor, they fit in any checkpoint.
        self._start_file = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._is_attached = True

    def _check_length(self, steps: int, steps_per_epoch: int) -> None:
        """Raise or warn if training for that many `steps` in all gives too few snapshots."""
        start, every = self._settings.start, self._settings.snapshot_every
        if self._settings.by_epoch:
            first = int(start) * steps_per_epoch
        else:
            first = math.ceil((start - _ROUNDING) * steps)
        if every:
            planned = (steps - first) // every
        else:
            planned = steps // steps_per_epoch - first // steps_per_epoch
        if planned >= 2 or self._has_begun:
            return
        message = (
            f"a posterior needs at least 2 snapshots, and start={start} leaves {max(planned, 0)}: "
            f"training has {steps} optimiser steps, {steps_per_epoch} to an epoch. Lower start, "
            f"{'lower' if every else 'set'} snapshot_every, or train for longer"
        )
        if not self._settings.by_epoch:
            raise InputError(message)
        # The run may be resumed with more epochs.
        warnings.warn(message, stacklevel=2)

    def _before_batch(self, optimizers: Iterable[Optimizer], epochs: float, share: float) -> None:
        """Begin the phase if it is due after `epochs`, which are that `share` of training."""
        if not self._has_begun:
            if (epochs if self._settings.by_epoch else share) < self._settings.start - _ROUNDING:
                self._rates.watch(optimizers, from_the_start=not epochs and not share)
                return
            point = Posterior.from_model(self._model, store_frozen=self._settings.store_frozen)
            self._start_file = torch.frombuffer(bytearray(point.to_bytes()), dtype=torch.uint8)
        self._swag.follow_unfrozen()
        self._hold_rate(optimizers)

    def _hold_rate(self, optimizers: Iterable[Optimizer]) -> None:
        if self._has_begun:
            self._rates.hold(optimizers, self._settings.lr)

    def _after_batch(self, stepped: bool) -> None:
        """Take a snapshot if one is due. A batch that only accumulated has not `stepped`."""
        # A branchout that cannot be placed fails after one batch, not at the first snapshot.
        self._swag._branch_names()
        if not self._has_begun:
            return
        self._within_epoch = True
        self._steps += stepped
        every = self._settings.snapshot_every
        if stepped and every and self._steps % every == 0:
            self._swag.collect()

    def _after_epoch(self) -> None:
        """Take the epoch's snapshot, once: a second call does nothing, even after resuming."""
        if self._within_epoch and not self._settings.snapshot_every:
            self._swag.collect()
        self._within_epoch = False

    def _state(self) -> dict[str, Any]:
        """Return `facts`, which JSON can hold, and `tensors` by group and name."""
        rates = asdict(self._rates)
        progress = {"steps": self._steps, "within_epoch": self._within_epoch, "rates": rates}
        facts = {"version": STATE_VERSION, "settings": asdict(self._settings), "progress": progress}
        tensors = {"swag": self._swag.state_dict(), "start": {"file": self._start_file}}
        return {"facts": facts, "tensors": tensors}

    def _restore(self, state: dict[str, Any]) -> None:
        facts, tensors = state["facts"], state["tensors"]
        if facts["version"] > STATE_VERSION:
            raise InputError.too_new("the checkpoint's SWAG state", facts["version"], STATE_VERSION)
        # Until the phase begins, the settings have had no effect and are free to change.
        if len(start_file := tensors["start"]["file"]):
            for name, ours in asdict(self._settings).items():
                if name != "start" and (theirs := facts["settings"][name]) != ours:
                    raise InputError(
                        f"the checkpoint's SWAG phase has {name}={theirs!r}, and this SWAGCallback "
                        f"{ours!r}: set it back, or resume from before the phase"
                    )
            self._swag.load_state_dict(tensors["swag"])
        self._start_file = start_file.to("cpu", copy=True)
        progress = facts["progress"]
        self._steps, self._within_epoch = progress["steps"], progress["within_epoch"]
        self._rates = HeldRates(**progress["rates"])


@dataclass
class HeldRates:
    """`watch` the optimisers before the SWAG phase, and `hold` them at each step in it.

    Every parameter group is held at the same `share` of its peak rate, so groups keep their ratios.
    `peaks` is keyed by the numbers of the optimiser and the group.
    """

    peaks: dict[str, float] = field(default_factory=dict)
    share: float | None = None

    def watch(self, optimizers: Iterable[Optimizer], from_the_start: bool) -> None:
        """Note the rates. Unless training was seen `from_the_start`, the peak may be past."""
        missed = not (self.peaks or from_the_start)
        for key, group in _groups(optimizers):
            rate = _declared(group) if missed else float(group["lr"])
            self.peaks[key] = max(self.peaks.get(key, 0.0), rate)

    def hold(self, optimizers: Iterable[Optimizer], lr: float | None) -> None:
        """Set every group's rate. `lr` is that of the group with the highest peak."""
        groups = dict(_groups(optimizers))
        for key, group in groups.items():
            if not self.peaks.get(key):  # A new group, or a warm-up that has not left 0.
                self.peaks[key] = _declared(group)
        if self.share is None:
            if not (highest := max(self.peaks.values(), default=0)):
                raise InputError("the SWAG phase needs an optimiser with a learning rate above 0")
            self.share = lr / highest if lr else DEFAULT_SHARE
        for key, group in groups.items():
            if isinstance(group["lr"], Tensor):  # A compiled step keeps reading this tensor.
                group["lr"].fill_(self.share * self.peaks[key])
            else:
                group["lr"] = self.share * self.peaks[key]


def _groups(optimizers: Iterable[Optimizer]) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, optimizer in enumerate(optimizers):
        for index, group in enumerate(optimizer.param_groups):
            if group.get("lr") is None:
                raise InputError(
                    "the optimiser chooses its own learning rate, so SWAG cannot hold it constant: "
                    "give the optimiser an lr"
                )
            yield f"{number}.{index}", group


def _declared(group: dict[str, Any]) -> float:
    """Return the rate that the group was given, before any scheduler changed it."""
    return float(group.get("max_lr", group.get("initial_lr", group["lr"])))


def sharding_error(cause: str) -> InputError:
    return InputError(
        f"SWAGCallback needs the whole model and its optimiser in each process, and {cause} shards "
        "them: train on one device, or with DDP"
    )


def _submodule(model: nn.Module, name: str | None) -> nn.Module:
    model = unwrap(model)
    try:
        return model.get_submodule(name or "")
    except AttributeError:
        children = ", ".join(child for child, _ in model.named_children())
        raise InputError(
            f"module: {type(model).__name__} has no submodule '{name}'; it has {children or 'none'}"
        ) from None


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
