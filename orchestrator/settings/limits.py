"""The largest value of each numeric setting. `docs/settings.md` has the same table."""

import sys
from collections.abc import Mapping
from typing import Any

from members.errors import InputError
from orchestrator.settings.checking import shown

MOST_MEMBERS = 100_000
# The largest learning rate. Optimisers can multiply it and stay below float32's largest number.
LARGEST_RATE = 1e30
LARGEST_INTEGER = 2**63 - 1
LONGEST_LIST = 1_000_000
LARGEST_FILE_BYTES = 100_000_000
# Limits on totals that several settings decide together.
MOST_CHAIN_SAMPLES = 1_000_000
MOST_SETTINGS_PER_RATE = 100_000
MOST_SEARCH_ROWS = 10_000_000

_KEYS_BY_LIMIT: dict[float, tuple[str, ...]] = {
    8192: ("data.image_size", "model.lora"),
    MOST_MEMBERS: (
        *("ensemble.members", "ensemble.min_members", "tune.members"),
        *("cyclic.cycles", "sampler.cycles"),
        *("resources.cpus_per_member", "resources.workers_per_member"),
    ),
    1_000_000: ("data.max_tokens", "evaluate.samples", "tune.trials"),
    10_000_000: ("train.epochs", "swag.epochs", "data.folds", "data.fold"),
    # The data or the work bounds these, so a huge value costs nothing, and is a way to say "all".
    LARGEST_INTEGER: (
        *("data.train_examples", "data.test_examples", "data.ignore_index"),
        *("train.batch_size", "evaluate.batch_size", "evaluate.bn_examples"),
        "evaluate.calibration_rows",
        *(
            "swag.rank",
            "swag.window",
            "tune.rank",
            "swag.snapshot_every",
            "sampler.samples_per_cycle",
        ),
        *("resources.workers", "resources.members_per_worker"),
    ),
    LARGEST_RATE: (
        *("train.lr", "train.final_lr", "train.weight_decay", "swag.lr", "tune.lr"),
        *("cyclic.lr", "cyclic.final_lr", "sampler.lr", "sampler.temperature"),
    ),
    2**256 - 1: ("seed",),
    # A huge threshold is a way to say "never", and draws at a huge scale are reported as diverged.
    sys.float_info.max: (
        *("train.clip_norm", "train.checkpoint_seconds", "swag.scale", "tune.scale"),
        *("resources.wait_minutes", "tune.minutes", "tune.max_cost", "data.missing"),
    ),
}
# Fractions and other naturally bounded settings declare their bound in their own field.
LIMITS = {key: limit for limit, keys in _KEYS_BY_LIMIT.items() for key in keys}


def check_limits(settings: Mapping[str, Any]) -> None:
    """Check values by dotted key. A limit also covers a list's items and a range's ends."""
    for key, value in settings.items():
        if isinstance(value, list):
            check_at_most(key, len(value), LONGEST_LIST, "items")
        if key in LIMITS:
            for number in _numbers_in(value):
                if number > LIMITS[key]:
                    raise InputError(
                        f"{key}: should be at most {written(LIMITS[key])}; got {shown(number)}"
                    )


def check_at_most(keys: str, count: int, limit: int, things: str) -> None:
    """Refuse settings that come to more `things` than the limit."""
    if count > limit:
        raise InputError(f"{keys}: should give at most {limit:,} {things}; got {count:,}")


def written(limit: float) -> str:
    """Format a limit as messages and the manual show it."""
    if isinstance(limit, float):
        return f"{limit:.2g}"
    return f"{limit:,}" if limit < LARGEST_INTEGER else f"2^{limit.bit_length()} - 1"


def _numbers_in(value: Any) -> list[float]:
    if isinstance(value, dict):
        value = [value["min"], value["max"]]
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, int | float)]
