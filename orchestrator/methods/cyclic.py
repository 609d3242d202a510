"""A cyclical learning rate, `Cycles.linear`, with a snapshot θᵢ at the end of each of n cycles.

SWA (Izmailov et al., 2018) predicts with their mean, θ̄ = (1 / n) Σᵢ θᵢ. Fast geometric ensembling
(Garipov et al., 2018) averages their predictions: p(y | x) = (1 / n) Σᵢ p(y | x, θᵢ).
"""

from dataclasses import replace
from functools import partial

from members.errors import InputError
from members.training.schedules import Cycles
from members.training.trainer import Recipe
from orchestrator.methods.interface import Method, Phase, SnapshotMethod, TrainingSize
from orchestrator.methods.swag import constant_lr_recipe
from orchestrator.settings import Experiment
from orchestrator.stages import Stage


def checked_cycles(setting: str, steps: int, count: int, sampling_share: float = 1.0) -> Cycles:
    if steps < 2 * count:
        raise InputError(
            f"{setting}: {count} cycles need at least {2 * count} steps, and the phase has "
            f"{steps}; lower this, or raise swag.epochs"
        )
    return Cycles(steps, count, sampling_share)


class CyclicPhase(Phase):
    stages = (Stage.LATER_PHASES, Stage.OPTIMIZER, Stage.CYCLIC)

    def recipe(self, experiment: Experiment, size: TrainingSize) -> Recipe:
        cyclic, recipe = experiment.cyclic, constant_lr_recipe(experiment)
        assert cyclic.lr and cyclic.final_lr is not None
        if cyclic.final_lr > cyclic.lr:
            raise InputError(
                f"cyclic.final_lr: {cyclic.final_lr:g} is above cyclic.lr, {cyclic.lr:g}"
            )
        cycles = checked_cycles("cyclic.cycles", recipe.epochs * size.batches, cyclic.cycles)
        schedule = partial(cycles.linear, lr=cyclic.lr, final_lr=cyclic.final_lr)
        return replace(recipe, schedule=schedule, snapshot_steps=cycles.sample_steps(1))


CYCLIC_PHASE = CyclicPhase("cyclic", "Cyclical rate", "cyclic.lr")
CYCLIC_MULTISWA = Method("multiswa_cyclic", "Cyclical MultiSWA", CYCLIC_PHASE)
FGE = SnapshotMethod("fge", "FGE", CYCLIC_PHASE)
