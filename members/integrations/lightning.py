"""SWAG as a callback for Lightning's Trainer."""

import math
from contextlib import suppress
from importlib import import_module
from typing import Any

from members.errors import InputError
from members.integrations.phase import PhaseCallback, sharding_error

_SHARDING = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}
_SPAWNING = {"_MultiProcessingLauncher", "_XLALauncher"}


def _callback_class() -> Any:
    """Subclass the Callback of both of Lightning's packages, since each accepts only its own."""
    bases = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        with suppress(ImportError):
            bases.append(import_module(name).Callback)
    if not bases:
        raise ModuleNotFoundError(
            "Lightning is not installed, or cannot be imported: run "
            "`pip install 'multiswag[lightning]'`",
            name="lightning",
        )
    return type("Callback", tuple(bases), {})


Callback: Any = _callback_class()


class SWAGCallback(PhaseCallback, Callback):
    """Ends training at a constant learning rate, and fits SWAG to snapshots of the weights.

    Call `posterior()` after `trainer.fit`. The state is kept in Lightning's checkpoints, so
    `ckpt_path` resumes it. Lightning does not restore random generators, so a resumed posterior
    can differ from an unbroken run's. `PhaseCallback` describes the arguments.
    """

    _fitting = False
    _loaded: dict[str, Any] | None = None
    _steps_before_batch = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._fitting, self._loaded = stage == "fit", None
        if not self._fitting:
            return
        if _class_names(trainer.strategy) & _SHARDING:
            raise sharding_error(type(trainer.strategy).__name__)
        if _class_names(trainer.strategy.launcher) & _SPAWNING:
            raise InputError(
                "this strategy trains in child processes, from which SWAGCallback's posterior "
                "would not come back: use strategy='ddp', or one device"
            )
        if not self._settings.by_epoch and trainer.max_epochs == trainer.max_steps == -1:
            raise InputError(
                f"start={self._settings.start} is a fraction of training, which has no set length: "
                "give the Trainer max_epochs or max_steps, or give start as a number of epochs"
            )

    def state_dict(self) -> dict[str, Any]:
        return self._state() if self._is_attached else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # It waits until the model is on its device. Only `fit` takes it up, so that testing the
        # best checkpoint does not undo later snapshots.
        self._loaded = state_dict if self._fitting else None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._is_attached and trainer.global_step and not trainer.ckpt_path:
            return  # The same Trainer goes on from where it stopped.
        inputs = self._example_inputs
        if inputs is None and not self._settings.module:
            inputs = pl_module.example_input_array
        self._attach(pl_module, inputs)
        if self._loaded:
            self._restore(self._loaded)
        self._loaded = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        steps = _steps_per_epoch(trainer)
        # With manual optimisation, max_steps counts each optimiser's steps.
        countable = pl_module.automatic_optimization or trainer.max_steps == -1
        if countable and not trainer.fast_dev_run:
            total = trainer.estimated_stepping_batches
            if max(steps, total) < math.inf:
                self._check_length(total, int(steps))

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._steps_before_batch = trainer.global_step
        steps = batch_idx // trainer.accumulate_grad_batches
        epochs = trainer.current_epoch + steps / _steps_per_epoch(trainer)
        # Training ends at whichever limit comes first. One that is not set is -1.
        share = max(epochs / trainer.max_epochs, trainer.global_step / trainer.max_steps)
        self._before_batch(trainer.optimizers, epochs, share)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        # The module's own code may have set the rate, or stepped a scheduler, within the batch.
        self._hold_rate(trainer.optimizers)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._hold_rate(trainer.optimizers)  # For monitors, which read it between batches.
        self._after_batch(stepped=trainer.global_step > self._steps_before_batch)
        # A checkpoint of this epoch may be written before on_train_epoch_end.
        if trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches:
            self._after_epoch()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # For an epoch that the module ended early. A stop within an epoch takes no snapshot.
        if trainer.is_last_batch:
            self._after_epoch()


def _steps_per_epoch(trainer: Any) -> float:
    batches = trainer.num_training_batches
    return batches if batches == math.inf else math.ceil(batches / trainer.accumulate_grad_batches)


def _class_names(value: object) -> set[str]:
    """Name the value's class and its bases, which may be from either of Lightning's packages."""
    return {base.__name__ for base in type(value).__mro__}
