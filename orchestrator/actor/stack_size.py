"""Decide how many members a worker trains at once."""

from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch

from members.memory import total_memory
from members.nn.devices import free_memory, is_gpu, peak_memory
from members.training.recording import GRAPHS
from members.training.stacking import stack_of
from members.training.trainer import Recipe, Trainer
from members.training.validation import validation_scores
from members.usercode import one_line
from orchestrator.actor.worker import Send, Task, Worker
from orchestrator.data import Dataset
from orchestrator.planning.plan import NOT_PORTABLE, NOT_STACKED, Plan
from orchestrator.planning.probing import why_not_stackable

# A member that needs more memory than this is taken to keep a GPU busy by itself.
SMALL_BYTES = 2**31
# The shares of memory that a stack may fill. The GPU's leaves room for fragmentation, cuDNN's
# workspace and a phase's overlap with the last; the host's for the workers of other GPUs.
GPU_SHARE, HOST_SHARE = 1 / 2, 1 / 8


@dataclass(frozen=True)
class MeasureStack(Task[tuple[int, str]]):
    """Finds the most members to stack on a worker's device, and any note for the user."""

    plan: Plan

    label = "a trial of stacking"

    @property
    def is_needed(self) -> bool:
        """Whether the answer on a GPU may differ from `plan.stack`."""
        experiment = self.plan.experiment
        return experiment.resources.workers_per_member == 1 and not experiment.own_training

    def run(self, worker: Worker, send: Send) -> tuple[int, str]:
        if not (is_gpu(worker.device) and self.is_needed):
            return self.plan.stack, ""
        return worker.hold(
            MeasureStack, partial(stack_limit, self.plan, worker.data, worker.device)
        )


def stack_limit(plan: Plan, data: Dataset, device: torch.device) -> tuple[int, str]:
    """Try a stack of two on the GPU. By default, its memory decides how many members fit."""
    resources, members = plan.experiment.resources, plan.experiment.ensemble.members
    given = resources.members_per_worker is not None
    most = plan.stack if given else min(members, HOST_SHARE * total_memory() // plan.member_bytes)
    if most < 2 or (not given and plan.member_bytes > SMALL_BYTES):
        return 1, ""
    try:
        obstacle = "" if plan.portable else NOT_PORTABLE
        if plan.portable and not plan.fixed_steps:
            obstacle = why_not_stackable(plan.network, data, device)
        needed = 0 if obstacle else _training_bytes(plan, data, device) + plan.member_bytes
    except Exception as error:  # The user's code can raise anything, and memory may run out.
        obstacle = one_line(error)
    torch.cuda.empty_cache()
    if obstacle:
        return 1, f"{NOT_STACKED}: {obstacle}"
    if given:
        return plan.stack, ""
    room = GPU_SHARE * (resources.gpus_per_member or 1) * free_memory(device)
    if needed > SMALL_BYTES or (limit := int(min(most, room // needed))) < 2:
        return 1, ""
    return limit, (
        f"Up to {limit} members share a GPU as a stack, at {needed / 1e6:,.0f} MB each; "
        "resources.members_per_worker sets another number"
    )


def _training_bytes(plan: Plan, data: Dataset, device: torch.device) -> int:
    """Measure a member's share of a stack that trains and validates as in the run."""
    experiment = plan.experiment
    train = data.batches("train", plan.batch_size, device)
    validation = data.batches("validation", experiment.evaluate.batch_size, device)
    # Adam keeps the most state, which exists from the second step on.
    recipe = Recipe(2, lambda _: 0.0, "adam", clip_norm=experiment.train.clip_norm, slack=None)
    autocast, replays = plan.autocasts_on(device), plan.replays_on(device)
    trainer = partial(Trainer, loss=data.loss, autocast=autocast, replays=replays)

    def work() -> None:
        networks = (plan.new_network(member, device) for member in range(2))
        stack = stack_of([trainer(one, train, recipe, 0) for one in networks])
        list(islice(stack.steps(), 2))
        if validation.rows:
            validation_scores(stack, islice(validation, 1), data.likelihood)

    _, peak = peak_memory(work, device)
    return peak // 2 * (GRAPHS if replays else 1)
