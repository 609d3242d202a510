"""SGLD (Welling and Teh, 2011, eq. 4), SGHMC (Chen et al., 2014, eq. 15) and their cyclical forms.

Each averages over n samples θᵢ of its chain: p(y | x) = (1 / n) Σᵢ p(y | x, θᵢ). The update is in
`members.training.sgmcmc`. cSGLD and cSGHMC (Zhang et al., 2020) take their step size from
`Cycles.cosine`, and add noise only in the last part of each cycle.
"""

from dataclasses import dataclass, replace
from functools import partial

from members.errors import InputError
from members.posteriors.posterior import Posterior
from members.training import schedules
from members.training.schedules import Cycles
from members.training.sgmcmc import Langevin, cycle_shares
from members.training.trainer import NOISY_SLACK, Recipe, Trainer
from orchestrator.methods.cyclic import checked_cycles
from orchestrator.methods.ensemble import annealing_recipe
from orchestrator.methods.interface import Phase, Setup, SnapshotMethod, TrainingSize
from orchestrator.settings import Experiment
from orchestrator.stages import Stage

# Over the phase, the step size of SGLD and SGHMC falls to about a thirteenth.
DECAY_OFFSET = 0.01


@dataclass(frozen=True)
class SamplerPhase(Phase):
    cyclical: bool
    momentum: bool

    stages = (Stage.LATER_PHASES, Stage.SAMPLER)
    needs_pretraining = False
    needs_plain_nll = True

    def recipe(self, experiment: Experiment, size: TrainingSize) -> Recipe:
        settings, steps = experiment.sampler, experiment.swag.epochs * size.batches
        assert settings.lr and settings.temperature is not None
        cycles = checked_cycles("sampler.cycles", steps, settings.cycles, settings.sampling_share)
        samples = cycles.sample_steps(settings.samples_per_cycle)
        if len(samples) < 2:
            raise InputError(
                "sampler.samples_per_cycle: a chain needs at least 2 samples, and gets 1; raise "
                "this, sampler.cycles or sampler.sampling_share"
            )
        if self.cyclical:
            schedule = partial(cycles.cosine, lr=settings.lr)
        else:  # Take as many samples as the cycles would, after a burn-in of up to half the phase.
            schedule = partial(schedules.power_decay, lr=settings.lr, offset=DECAY_OFFSET)
            late = range(min(steps // 2, steps - len(samples)), steps)
            samples = tuple(schedules.spread(late, len(samples)))
        # The loss is a mean over the labelled targets, so their number scales the noise.
        langevin = Langevin(
            settings.friction if self.momentum else 1.0,
            settings.temperature / size.targets,
            cycles.is_sampling if self.cyclical else None,
        )
        return replace(
            annealing_recipe(experiment),
            schedule=schedule,
            langevin=langevin,
            snapshot_steps=samples,
            slack=NOISY_SLACK,
        )

    def scores_snapshots(self, experiment: Experiment) -> bool:
        return self.cyclical and experiment.sampler.cycle_weights

    def finish(
        self, plan: Setup, member: int, trainer: Trainer, found: Posterior, scores: list[float]
    ) -> Posterior:
        if not self.scores_snapshots(plan.experiment):
            return found
        cycles = Cycles(trainer.total_steps, plan.experiment.sampler.cycles)
        shares = cycle_shares(scores, list(map(cycles.index, trainer.recipe.snapshot_steps)))
        return replace(found, shares=tuple(reversed(shares)))


class SamplerMethod(SnapshotMethod):
    spread_settings = ("sampler.temperature",)


SAMPLERS = [
    SamplerMethod(name, label, SamplerPhase(name, label, "sampler.lr", cyclical, momentum))
    for name, label, cyclical, momentum in (
        ("sgld", "SGLD", False, False),
        ("sghmc", "SGHMC", False, True),
        ("csgld", "cSGLD", True, False),
        ("csghmc", "cSGHMC", True, True),
    )
]
