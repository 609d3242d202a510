"""Which settings a run chooses, which values it tries, and how much work that may take."""

from dataclasses import dataclass

from members.posteriors.posterior import default_scale
from orchestrator.data import Dataset
from orchestrator.methods import METHODS, PHASES, SWAG, method_named
from orchestrator.planning.plan import Plan, longest_window
from orchestrator.search.candidates import Candidate, distinct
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


def unset_keys(given: Experiment, plan: Plan, data: Dataset) -> list[str]:
    """Return the settings that a new run chooses. `given` is the experiment without defaults."""
    if SWAG not in plan.recipes or data.rows("validation") < LEAST_ROWS:
        return []
    keys = [LR] if given.swag.lr is None and not given.own_training else []
    keys += [SCALE] if given.swag.scale is None and _has_draws(plan) else []
    # If the rate and the scale are both set, as by a search, the window is left alone too.
    if keys and given.swag.window is None and len(_windows(plan)) > 1:
        keys.append(WINDOW)
    while keys and ChoiceSpace(plan, data, keys).draws < LEAST_DRAWS:
        keys = [key for key in keys if key != LR] if LR in keys and SCALE in keys else []
    return keys


@dataclass(frozen=True)
class ChoiceSpace:
    """The values that are tried for the settings in `keys`. Others stay as in the plan."""

    plan: Plan
    data: Dataset
    keys: list[str]

    @property
    def default(self) -> Candidate:
        """What the run would use without choosing. A window of None is all snapshots."""
        swag = self.plan.experiment.swag
        scale = default_scale(self.plan.rank) if swag.scale is None else swag.scale
        return {LR: swag.lr, WINDOW: swag.window, SCALE: scale if _has_draws(self.plan) else 0.0}

    @property
    def is_possible(self) -> bool:
        """Whether there is a choice to make. The user's training may give nothing to draw from."""
        has_draws = SWAG in self.plan.recipes and _has_draws(self.plan)
        return LR in self.keys or (bool(self.keys) and has_draws)

    @property
    def unaffected(self) -> list[str]:
        """The predictions that are certain to be needed, and that the choice cannot change."""
        if self.plan.experiment.own_training:  # Its methods are known once all members are in.
            return []
        if self.plan.summarises:  # Rows go through all members together.
            return []
        waiting = self._following_the_rate | ({SWAG} if self.keys else set())
        return [name for name in self.plan.scored if method_named(name).phase.name not in waiting]

    @property
    def phases(self) -> dict[float | None, str]:
        """The phase that is trained for each learning rate."""
        lr = self.default[LR]
        if LR not in self.keys or lr is None:
            return {lr: SWAG}
        rates = [lr if factor == 1 else rounded(factor * lr) for factor in LR_FACTORS]
        return {rate: trial_phase(rate) for rate in rates}

    @property
    def rates(self) -> dict[str, float]:
        """The learning rate of each SWAG phase that is trained, by its name."""
        return {name: lr for lr, name in self.phases.items() if lr and SWAG in self.plan.recipes}

    @property
    def _following_the_rate(self) -> set[str]:
        """The phases that must wait for the choice of the rate."""
        constant = (name for name in self.plan.recipes if Stage.CONSTANT_LR in PHASES[name].stages)
        return set(constant) if LR in self.keys else set()

    def training_plan(self) -> Plan:
        """Return the plan that trains each rate, and no other phase that depends on the rate."""
        plan, waiting = self.plan, self._following_the_rate
        if not waiting:
            return plan
        kept = {name: plan for name in plan.recipes if name not in waiting}
        tried = {name: plan.with_settings({LR: lr}) for name, lr in self.rates.items()}
        return plan.training(kept | tried)

    def first_round(self) -> list[Candidate]:
        """Try each rate at the defaults, and at each window: at scale 0, unless a scale is set."""
        default = self.default
        windows = _windows(self.plan) if WINDOW in self.keys else [default[WINDOW]]
        scale = 0.0 if SCALE in self.keys else default[SCALE]
        found = [default | {LR: lr} for lr in self.phases]
        found += [{LR: lr, WINDOW: one, SCALE: scale} for lr in self.phases for one in windows]
        return distinct(found)

    def second_round(self, leader: Candidate) -> list[Candidate]:
        """Try each scale at the first round's best, and at the default, whose draws vary most."""
        scales = [rounded(f * self.default[SCALE]) for f in SCALE_FACTORS if SCALE in self.keys]
        found = (one | {SCALE: scale} for one in (leader, self.default) for scale in scales)
        return [one for one in distinct(found) if one not in self.first_round()]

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
        means = sum(not one[SCALE] for one in first)
        sampled = len(first) - means + len(self.second_round(first[-1]))
        affordable = spare / (data.rows("validation") + refresh) - means
        return min(int(affordable / max(sampled, 1)), most)


def _has_draws(plan: Plan) -> bool:
    return any(METHODS[name].uses_scale for name in plan.experiment.ensemble.methods)


def _windows(plan: Plan) -> list[int | None]:
    """All snapshots, the last half of them or as many as are kept, and a third of those."""
    half = min(longest_window(plan.experiment, plan.ranks), plan.snapshots // 2)
    return [None, *(window for window in (half, half // 3) if window >= 3)]
