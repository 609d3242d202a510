"""Decide how many members a worker trains at once."""

import torch

from orchestrator.data import Dataset
from orchestrator.planning.plan import Plan


def stack_limit(plan: Plan, data: Dataset, device: torch.device) -> tuple[int, str]:
    """Return the most members to stack on this worker's device, and any note for the user."""
    return plan.stack, ""
