"""Give settings their defaults, unless the user or an earlier default has set them."""

from typing import Any

from orchestrator.settings import Experiment


def is_set(experiment: Experiment, key: str) -> bool:
    section, name = key.split(".")
    settings = getattr(experiment, section)
    return name in settings.model_fields_set and getattr(settings, name) is not None


def filled(experiment: Experiment, defaults: dict[str, Any]) -> Experiment:
    return experiment.override({k: v for k, v in defaults.items() if not is_set(experiment, k)})


def usual_batch_size(rows: int) -> int:
    return 32 if rows < 2000 else 64 if rows < 20_000 else 128
