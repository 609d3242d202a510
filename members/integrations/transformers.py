"""SWAG as a callback for the Transformers Trainer."""

import json
import math
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.hooks import RemovableHandle

from members import files
from members.errors import DamagedError, InputError, StorageError
from members.integrations.phase import PhaseCallback, sharding_error

try:
    from transformers import TrainerCallback
    from transformers.trainer_utils import has_length
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}: run `pip install 'multiswag[hf]'`", name=error.name
    ) from error

FILE, KIND = "multiswag.safetensors", "SWAG callback's state"
# A callback is not told which checkpoint is being resumed. So an entry under this key in
# trainer_state.json gives its folder, the last step counted, and a token that `FILE` must match.
ENTRY = "multiswag"


class SWAGCallback(PhaseCallback, TrainerCallback):
    """Ends training at a constant learning rate, and fits SWAG to snapshots of the weights.

    Call `posterior()` after `trainer.train`. The state is a file in each checkpoint's folder, so
    `resume_from_checkpoint` resumes it. If you have moved that folder, give its path in
    `TrainingArguments` too. `PhaseCallback` describes the arguments. Data without a length needs
    `snapshot_every` and a fractional `start`. `hyperparameter_search` is refused.
    """

    _hook: RemovableHandle | None = None
    _saved_step: int | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _check_arguments(args)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        _check_arguments(args)  # `add_callback` comes after on_init_end.
        if state.is_hyper_param_search:
            raise InputError("SWAGCallback follows one run: remove it for hyperparameter_search")
        self._attach(given["model"], self._example_inputs)
        if entry := _entry(vars(state)):
            self._restore(_saved_state(args, state.global_step, entry))
        if has_length(loader := given["train_dataloader"]):
            steps = math.ceil(len(loader) / args.gradient_accumulation_steps)
            self._check_length(state.max_steps, max(steps, 1))
        elif self._settings.snapshot_every and not (
            self._settings.by_epoch and self._settings.start
        ):
            self._check_length(state.max_steps, state.max_steps)
        else:
            raise InputError(
                "the training data has no length, so the Trainer has no epochs: give SWAGCallback "
                "snapshot_every, and start as a fraction"
            )
        folder = str(Path(args.output_dir).resolve())
        entry = {"folder": folder, "token": secrets.token_hex(8), "step": state.global_step}
        state.stateful_callbacks[ENTRY], self._saved_step = entry, None

        # on_save comes after older checkpoints are deleted, when a kill would lose the snapshots,
        # and never for a checkpoint on SIGTERM. The optimiser is saved in good time for both.
        optimizer = given["optimizer"]
        while hasattr(optimizer, "optimizer"):  # Accelerate's wrappers.
            optimizer = optimizer.optimizer
        self._unhook()
        self._hook = optimizer.register_state_dict_pre_hook(lambda _: self._save(args, state))

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        share = state.global_step / state.max_steps
        self._before_batch([given["optimizer"]], state.epoch or 0, share)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._hold_rate([given["optimizer"]])
        # The Trainer logs the scheduler's record of the rate, not the optimiser's.
        if self._has_begun and hasattr(scheduler := given["lr_scheduler"], "_last_lr"):
            scheduler._last_lr = [float(group["lr"]) for group in given["optimizer"].param_groups]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._count_step(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # For an epoch that a callback ended early. A stop within an epoch takes no snapshot.
        if not control.should_training_stop:
            self._after_epoch()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._saved_step != state.global_step:  # save_only_model leaves the optimiser out.
            self._save(args, state)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._unhook()

    def _count_step(self, state: Any) -> None:
        if state.global_step > (entry := state.stateful_callbacks[ENTRY])["step"]:
            entry["step"] = state.global_step
            # Resuming a run that finished within an epoch makes the Trainer take a surplus step.
            if state.global_step > state.max_steps:
                return
            self._after_batch(stepped=True)
            if float(state.epoch).is_integer():
                self._after_epoch()

    def _save(self, args: Any, state: Any) -> None:
        folder = _checkpoint(args.output_dir, state.global_step)
        if not (args.should_save and folder.is_dir()):
            return
        self._count_step(state)  # An earlier callback may save before our on_step_end.
        held = self._state()
        facts = held["facts"] | {"token": state.stateful_callbacks[ENTRY]["token"]}
        try:
            with files.writing(folder / FILE) as file:
                file.writelines(files.encode_in_chunks(KIND, held["tensors"], facts))
        except OSError as error:
            raise StorageError.writing(folder / FILE, error) from error
        self._saved_step = state.global_step

    def _unhook(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None


def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """Return the newest complete checkpoint in `output_dir`, or None, to resume from.

    `resume_from_checkpoint=True` fails if there is none yet, or if a kill cut the newest short.
    """
    steps = (path.name.partition("-")[2] for path in Path(output_dir).glob("checkpoint-*"))
    for step in sorted((int(step) for step in steps if step.isdecimal()), reverse=True):
        folder = _checkpoint(output_dir, step)
        with suppress(FileNotFoundError, json.JSONDecodeError, DamagedError):
            # The Trainer writes this file last.
            entry = _entry(json.loads((folder / "trainer_state.json").read_bytes()))
            if not entry or _belongs(folder / FILE, entry):
                return str(folder)
    return None


def _entry(state: dict[str, Any]) -> dict[str, Any] | None:
    """Return our entry in a trainer's state, unless later steps were taken without the callback."""
    entry = state.get("stateful_callbacks", {}).get(ENTRY)
    return entry if entry and entry["step"] == state["global_step"] else None


def _checkpoint(output_dir: str | os.PathLike[str], step: int) -> Path:
    return Path(output_dir) / f"checkpoint-{step}"


def _belongs(path: Path, entry: dict[str, Any]) -> bool:
    return path.is_file() and files.read_header(path, KIND)["facts"]["token"] == entry["token"]


def _saved_state(args: Any, step: int, entry: dict[str, Any]) -> dict[str, Any]:
    folders = [_checkpoint(args.output_dir, step), _checkpoint(entry["folder"], step)]
    if isinstance(args.resume_from_checkpoint, str | os.PathLike):
        folders.insert(0, Path(args.resume_from_checkpoint))
    for folder in folders:
        if _belongs(folder / FILE, entry):
            tensors, facts = files.read(folder / FILE, KIND)
            return {"facts": facts, "tensors": tensors}
    raise InputError(
        f"the checkpoint's {FILE} is not in {_checkpoint(args.output_dir, step)}, or is another "
        "run's. If the checkpoint was moved, give its path as resume_from_checkpoint in "
        "TrainingArguments too; else resume from multiswag.transformers.last_checkpoint(folder)"
    )


def _check_arguments(args: Any) -> None:
    # `accelerate launch` asks for FSDP through the environment alone.
    if args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        raise sharding_error("FSDP")
    if args.deepspeed or args.deepspeed_plugin:
        raise sharding_error("DeepSpeed")
    if (optim := getattr(args.optim, "value", args.optim)).endswith(("layerwise", "lomo")):
        raise InputError(
            f"optim='{optim}' steps during the backward pass, where SWAGCallback cannot hold its "
            "rate: choose another optimiser"
        )
