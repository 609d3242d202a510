"""Which settings a run chooses, which values it tries, and how much work that may take."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from members.posteriors.posterior import default_scale
from members.training import schedules
from orchestrator.data import Dataset
from orchestrator.methods import METHODS, PHASES, SWAG
from orchestrator.planning.plan import Plan, longest_window
from orchestrator.settings import Experiment
from orchestrator.settings.tuning import rounded
from orchestrator.stages import Stage
from orchestrator.store.searches import trial_phase

LR, WINDOW, SCALE = "swag.lr", "swag.window", "swag.scale"
# The learning rates and scales that are tried, as multiples of the defaults.
LR_FACTORS, SCALE_FACTORS = (1, 0.1), (1, 0.25, 2, 6)
# Choosing may add this share to a run's forward passes, and needs this many validation rows.
EXTRA_COST, LEAST_ROWS = 0.45, 20
# The bounds on a member's draws for one candidate.
LEAST_DRAWS, MOST_DRAWS = 2, 10
# A training step's cost for a row, in forward passes.
STEP_PASSES = 3


class Candidate(NamedTuple):
    """Values of the three settings. A window of None is all snapshots."""

    lr: float | None
    window: int | None
    scale: float


def unset_keys(given: Experiment, plan: Plan, data: Dataset) -> list[str]:
    """Return the settings that a new run chooses. `given` is the experiment without defaults."""
    if SWAG not in plan.recipes or data.rows("validation") < LEAST_ROWS:
        return []
    keys = [LR] if given.swag.lr is None and not given.own_training else []
    keys += [SCALE] if given.swag.scale is None and _has_draws(plan) else []
    # If the rate and the scale are both set, as by a search, the window is left alone too.
    if keys and given.swag.window is None and len(_windows(plan)) > 1:
        keys.append(WINDOW)
    while keys and Candidates(plan, data, keys).draws < LEAST_DRAWS:
        keys = [key for key in keys if key != LR] if LR in keys and SCALE in keys else []
    return keys


@dataclass(frozen=True)
class Candidates:
    """The values that are tried for the settings in `keys`. Others stay as in the plan."""

    plan: Plan
    data: Dataset
    keys: list[str]

    @property
    def default(self) -> Candidate:
        """What the run would use without choosing."""
        swag = self.plan.experiment.swag
        scale = default_scale(self.plan.rank) if swag.scale is None else swag.scale
        return Candidate(swag.lr, swag.window, scale if _has_draws(self.plan) else 0.0)

    @property
    def is_possible(self) -> bool:
        """False if the user's own training turned out to give nothing to draw from."""
        return LR in self.keys or (SWAG in self.plan.recipes and _has_draws(self.plan))

    @property
    def phases(self) -> dict[float | None, str]:
        """The phase that is trained for each learning rate."""
        lr = self.default.lr
        if LR not in self.keys or lr is None:
            return {lr: SWAG}
        rates = [lr if factor == 1 else rounded(factor * lr) for factor in LR_FACTORS]
        return {rate: trial_phase(rate) for rate in rates}

    def training_plan(self) -> Plan:
        """Return the plan that trains each rate, and no other phase that depends on the rate."""
        if LR not in self.keys:
            return self.plan
        recipes, ranks = self.plan.recipes, self.plan.ranks
        kept = {n: r for n, r in recipes.items() if Stage.CONSTANT_LR not in PHASES[n].stages}
        tried = {
            name: replace(recipes[SWAG], schedule=partial(schedules.constant, lr=lr or 0))
            for lr, name in self.phases.items()
        }
        return replace(
            self.plan, recipes=kept | tried, ranks=ranks | dict.fromkeys(tried, ranks[SWAG])
        )

    def first_round(self) -> list[Candidate]:
        """Try each rate at the defaults, and at each window: at scale 0, unless a scale is set."""
        windows = _windows(self.plan) if WINDOW in self.keys else [self.default.window]
        scale = 0.0 if SCALE in self.keys else self.default.scale
        found = [self.default._replace(lr=lr) for lr in self.phases]
        found += [Candidate(lr, window, scale) for lr in self.phases for window in windows]
        return list(dict.fromkeys(found))

    def second_round(self, leader: Candidate) -> list[Candidate]:
        """Try each scale at the first round's best, and at the default, whose draws vary most."""
        scales = [rounded(f * self.default.scale) for f in SCALE_FACTORS if SCALE in self.keys]
        found = (one._replace(scale=scale) for one in (leader, self.default) for scale in scales)
        return [one for one in dict.fromkeys(found) if one not in self.first_round()]

    @property
    def draws(self) -> int:
        """A member's draws for each candidate: as many as `EXTRA_COST` leaves room for."""
        plan, data = self.plan, self.data
        most = min(max(plan.experiment.evaluate.samples, LEAST_DRAWS), MOST_DRAWS)
        if plan.experiment.own_training:  # Its cost is not known.
            return most
        refresh = plan.refreshed_rows(data)
        epoch = STEP_PASSES * data.rows("train") + data.rows("validation")
        usual = epoch * sum(recipe.epochs for recipe in plan.recipes.values())
        for name in plan.scored:
            rows = sum(data.rows(one.split("test")) for one in plan.scored_on(name))
            usual += plan.draws(name) * (rows + refresh)
        spare = EXTRA_COST * usual - epoch * plan.recipes[SWAG].epochs * (len(self.phases) - 1)
        first = self.first_round()
        means = sum(not one.scale for one in first)
        sampled = len(first) - means + len(self.second_round(first[-1]))
        affordable = spare / (data.rows("validation") + refresh) - means
        return min(int(affordable / max(sampled, 1)), most)


def _has_draws(plan: Plan) -> bool:
    return any(METHODS[name].uses_scale for name in plan.experiment.ensemble.methods)


def _windows(plan: Plan) -> list[int | None]:
    """All snapshots, the last half of them or as many as are kept, and a third of those."""
    half = min(longest_window(plan.experiment, plan.ranks), plan.snapshots // 2)
    return [None, *(window for window in (half, half // 3) if window >= 3)]
