"""The driver's side of a search: which trials are left, and what happens to their updates."""

from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.progress import Display
from orchestrator.store.searches import SearchFolder
from orchestrator.tuning.early_stopping import ASHAWithMargin
from orchestrator.tuning.proposals import OptunaProposals
from orchestrator.tuning.space import Space
from orchestrator.tuning.trial import TrialUpdate
from orchestrator.tuning.trial_state import is_due, rates_left, trials_of


class Search:
    """The `count` trials still to run, one for each learning rate.

    `proposals` chooses the learning rates if Optuna is used. Otherwise they are those in `due`.
    """

    def __init__(self, space: Space, folder: SearchFolder, display: Display) -> None:
        self.space, self.folder, self.display = space, folder, display
        records = trials_of(space, folder.trials())
        self.count = rates_left(space, records)
        self.due = [record.lr for record in records if is_due(space, record)]
        self.proposals = OptunaProposals(space, records) if space.rates() is None else None
        self.budget_seconds = space.tune.minutes and 60 * space.tune.minutes
        self._asha = ASHAWithMargin(records)
        self._shown: dict[float, str] = {}

    @contextmanager
    def started(self, slots: int, where: str) -> Iterator[None]:
        """Announce the trials, and show their progress. `slots` of them fit at once, if known."""
        at_once = f", {min(slots, self.count)} at a time," if slots else ""
        self.display.note(
            f"Trying up to {self.count} rate(s) at {len(self.space.slices)} setting(s) each"
            f"{at_once} {where}"
        )
        with self.display.bars():
            yield

    def stops_early(self, lr: float, update: TrialUpdate) -> bool:
        """Decide whether a trial stops at this update. If so, store it as stopped."""
        if update.rung is None or not self._asha.should_stop(update.rung, update.nll):
            return False
        record = self.folder.read_trial(lr)
        record.status = "stopped"
        self.folder.write_trial(record)
        return True

    def show(self, lr: float, update: TrialUpdate) -> None:
        self.display.bar(f"lr {lr:g}", update.share, 1, update.status)
        if self._shown.get(lr) != update.status and update.share < 1:
            self._shown[lr] = update.status
            self.display.detail(f"lr {lr:g}: {update.status}")

    def show_end(self, lr: float, last: TrialUpdate) -> None:
        self.display.drop_bar(f"lr {lr:g}")
        ending = "" if last.rung is None else "stopped early, with "
        self.display.note(f"lr {lr:g}: {ending}{last.status}")
