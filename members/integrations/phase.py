"""The SWAG phase of a training loop that belongs to a framework: all that the callbacks share."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from numbers import Integral, Real
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from members.errors import InputError
from members.files import FileInMemory
from members.integrations.rates import Rates
from members.nn.models import Inputs, unwrap
from members.posteriors.posterior import Posterior
from members.posteriors.swag import SWAG

STATE_VERSION = 1
# Keeps a start of 0.7 from missing step 7 of 10 by rounding.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Settings:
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
    """The arguments and results of a callback. A subclass passes its framework's events on.

    `start` is the number of epochs before the SWAG phase or, as a float below 1, the fraction of
    training. `lr` is the constant rate, by default half the highest rate before the phase; other
    parameter groups keep their ratios to the fastest. `snapshot_every` counts optimiser steps, and
    None takes a snapshot at each epoch's end. `module` names the submodule to collect, if not the
    whole model. The other arguments are `SWAG`'s.
    """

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
        if not (_is_whole(start, 0) or (_is_number(start) and 0 <= start < 1)):
            raise InputError(
                "start must be a whole number of epochs, such as 8, or a fraction of training "
                f"below 1, such as 0.75; got {start!r}"
            )
        if lr is not None and not (_is_number(lr) and 0 < lr < math.inf):
            raise InputError(f"lr must be a number above 0; got {lr!r}")
        if snapshot_every is not None and not _is_whole(snapshot_every, 1):
            raise InputError(
                f"snapshot_every must be a whole number of steps, 1 or more; got {snapshot_every!r}"
            )
        if not _is_whole(rank, 0):
            raise InputError(f"rank must be a whole number, 0 or more; got {rank!r}")
        if not isinstance(module, str | None):
            raise InputError(
                f"module must be a submodule's name, such as 'net'; got a {type(module).__name__}"
            )
        # Plain Python numbers, since NumPy's would keep a checkpoint from loading safely.
        self._settings = Settings(
            int(start) if isinstance(start, Integral) else float(start),
            None if lr is None else float(lr),
            None if snapshot_every is None else int(snapshot_every),
            int(rank),
            branchout,
            module,
            bool(store_frozen),
        )
        self._example_inputs = example_inputs
        self._phase: Phase | None = None

    @property
    def snapshots(self) -> int:
        return self._phase.swag.snapshots if self._phase else 0

    def posterior(self) -> Posterior:
        """The Gaussian fitted to the snapshots so far."""
        phase = self._begun()
        if self.snapshots < 2:
            raise InputError(
                "a posterior needs at least 2 snapshots, and training ended with "
                f"{self.snapshots}, {phase.progress.steps} steps into the SWAG phase: lower start "
                "or snapshot_every, or keep early stopping from ending the phase"
            )
        return phase.swag.posterior()

    def start_posterior(self) -> Posterior:
        """A point mass at the weights with which the SWAG phase began, for a deep ensemble."""
        content = self._begun().start_file.numpy().tobytes()
        return Posterior.load(FileInMemory("the SWAG phase's starting weights", content))

    def _begun(self) -> "Phase":
        if self._phase is None:
            raise InputError("this SWAGCallback has not run: give it to a Trainer, and train first")
        if not self._phase.begun:
            raise InputError(
                f"training ended before the SWAG phase began at start={self._settings.start}: "
                "lower start, train for longer, or turn early stopping off"
            )
        return self._phase


@dataclass
class Progress:
    """Optimiser steps taken in the phase, and whether it has trained since an epoch last ended."""

    steps: int = 0
    within_epoch: bool = False
    rates: Rates = field(default_factory=Rates)


class Phase:
    """Decides when the phase begins and when a snapshot is due, and can be checkpointed."""

    def __init__(self, settings: Settings, model: nn.Module, example_inputs: Inputs) -> None:
        check_whole_weights(model)
        self.settings = settings
        self.model = _submodule(model, settings.module)
        self.swag = SWAG(
            self.model,
            settings.rank,
            settings.branchout,
            example_inputs=example_inputs,
            store_frozen=settings.store_frozen,
        )
        self.progress = Progress()
        # The bytes of the starting weights' posterior: as a tensor, they fit in any checkpoint.
        self.start_file = torch.empty(0, dtype=torch.uint8, device="cpu")

    @property
    def begun(self) -> bool:
        return bool(len(self.start_file))

    def check_length(self, steps: int, steps_per_epoch: int) -> None:
        """Say before training if that many `steps` in all are too few for a posterior."""
        start, every = self.settings.start, self.settings.snapshot_every
        if self.settings.by_epoch:
            first = int(start) * steps_per_epoch
        else:
            first = math.ceil((start - _ROUNDING) * steps)
        if every:
            planned = (steps - first) // every
        else:
            planned = steps // steps_per_epoch - first // steps_per_epoch
        if planned >= 2 or self.begun:
            return
        message = (
            f"a posterior needs at least 2 snapshots, and start={start} leaves {max(planned, 0)}: "
            f"training has {steps} optimiser steps, {steps_per_epoch} to an epoch. Lower start, "
            f"{'lower' if every else 'set'} snapshot_every, or train for longer"
        )
        if not self.settings.by_epoch:
            raise InputError(message)
        # The run may be resumed with more epochs.
        warnings.warn(message, stacklevel=2)

    def before_batch(self, optimizers: Iterable[Optimizer], epochs: float, share: float) -> None:
        """`epochs` are done so far, which is that `share` of training."""
        if not self.begun:
            if (epochs if self.settings.by_epoch else share) < self.settings.start - _ROUNDING:
                self.progress.rates.watch(optimizers, from_the_start=not epochs and not share)
                return
            point = Posterior.from_model(self.model, store_frozen=self.settings.store_frozen)
            self.start_file = torch.frombuffer(bytearray(point.to_bytes()), dtype=torch.uint8)
        self.swag.follow_unfrozen()
        self.hold_rate(optimizers)

    def hold_rate(self, optimizers: Iterable[Optimizer]) -> None:
        if self.begun:
            self.progress.rates.hold(optimizers, self.settings.lr)

    def after_batch(self, stepped: bool) -> None:
        """A batch whose gradients were only accumulated has not `stepped`."""
        # A branchout that cannot be placed fails after one batch, not at the first snapshot.
        self.swag._branch_names()
        if not self.begun:
            return
        self.progress.within_epoch = True
        self.progress.steps += stepped
        every = self.settings.snapshot_every
        if stepped and every and self.progress.steps % every == 0:
            self.swag.collect()

    def after_epoch(self) -> None:
        """A second call for the same epoch does nothing, even after resuming."""
        if self.progress.within_epoch and not self.settings.snapshot_every:
            self.swag.collect()
        self.progress.within_epoch = False

    def state(self) -> dict[str, Any]:
        """Return `facts`, which JSON can hold, and `tensors` by group and name."""
        facts = {"settings": asdict(self.settings), "progress": asdict(self.progress)}
        tensors = {"swag": self.swag.state_dict(), "start": {"file": self.start_file}}
        return {"facts": {"version": STATE_VERSION, **facts}, "tensors": tensors}

    def restore(self, state: dict[str, Any]) -> None:
        facts, tensors = state["facts"], state["tensors"]
        if facts["version"] > STATE_VERSION:
            raise InputError.too_new("the checkpoint's SWAG state", facts["version"], STATE_VERSION)
        # Until the phase begins, the settings have had no effect and are free to change.
        if len(start_file := tensors["start"]["file"]):
            for name, ours in asdict(self.settings).items():
                if name != "start" and (theirs := facts["settings"][name]) != ours:
                    raise InputError(
                        f"the checkpoint's SWAG phase has {name}={theirs!r}, and this SWAGCallback "
                        f"{ours!r}: set it back, or resume from before the phase"
                    )
            self.swag.load_state_dict(tensors["swag"])
        self.start_file = start_file.to("cpu", copy=True)
        self.progress = Progress(
            **facts["progress"] | {"rates": Rates(**facts["progress"]["rates"])}
        )


def sharding_error(cause: str) -> InputError:
    return InputError(
        f"SWAGCallback needs the whole model and its optimiser in each process, and {cause} shards "
        "them: train on one device, or with DDP"
    )


def check_whole_weights(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        # The marks of FSDP2 and tensor parallelism, of FSDP, and of DeepSpeed's stage 3.
        if any(hasattr(weight, mark) for mark in ("device_mesh", "_fsdp_flattened", "ds_id")):
            raise sharding_error(f"the parallelism applied to '{name}'")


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


def _is_whole(value: Any, least: int) -> bool:
    return _is_number(value) and isinstance(value, Integral) and int(value) >= least
