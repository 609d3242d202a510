"""Learning rates that Optuna proposes, each from the results of the trials before it."""

from collections.abc import Hashable

from members.seeds import derive_seed
from orchestrator.settings.tuning import Range, rounded
from orchestrator.store.searches import TrialRecord
from orchestrator.tuning.space import Space
from orchestrator.tuning.trial_state import is_due, trial_loss


class OptunaProposals:
    """A TPE study that knows the ended trials in `records`, and first proposes the unfinished."""

    def __init__(self, space: Space, records: list[TrialRecord]) -> None:
        import optuna

        assert isinstance(space.lr, Range)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed = derive_seed(space.experiment.seed, "optuna", len(records)) % 2**32
        # Optuna's default of 10 random trials would use up a whole budget.
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=3)
        self._study = optuna.create_study(sampler=sampler)
        self._range = optuna.distributions.FloatDistribution(space.lr.min, space.lr.max, log=True)
        self._running: dict[Hashable, optuna.Trial] = {}
        self._rates: dict[Hashable, float] = {}
        for record in records:
            if is_due(space, record):
                self._study.enqueue_trial({"lr": record.lr})
            else:
                ended = optuna.trial.create_trial(
                    params={"lr": record.lr},
                    distributions={"lr": self._range},
                    value=trial_loss(space, record),
                )
                self._study.add_trial(ended)

    def ask(self, trial_id: Hashable) -> float:
        """Return the learning rate of a new trial, rounded unless another trial is running that."""
        trial = self._running[trial_id] = self._study.ask({"lr": self._range})
        lr = min(max(rounded(trial.params["lr"]), self._range.low), self._range.high)
        self._rates[trial_id] = trial.params["lr"] if lr in self._rates.values() else lr
        return self._rates[trial_id]

    def tell(self, trial_id: Hashable, loss: float) -> None:
        del self._rates[trial_id]
        self._study.tell(self._running.pop(trial_id), loss)
