"""What a run and a search share: a held folder, and a Ray that starts only if there is work."""

import textwrap
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Self

import psutil

from members.swag import check_memory
from orchestrator.data import Dataset
from orchestrator.display import Display
from orchestrator.distributed import runtime
from orchestrator.plan import Plan, blame
from orchestrator.reuse import adopt
from orchestrator.settings import Experiment
from orchestrator.store import Folder

if TYPE_CHECKING:
    from orchestrator.distributed.workplace import Workplace


class Session:
    def __init__(self, plan: Plan, data: Dataset, folder: Folder) -> None:
        self.plan = plan
        self.data = data
        self.folder = folder
        self.display = Display(folder.log)
        self._cleanup = ExitStack()

    @contextmanager
    def held(self, experiment: Experiment) -> Iterator[Self]:
        """Claim the folder for `experiment`. A Ray embedded meanwhile ends with the block."""
        plan, data = self.plan, self.data
        if not runtime.connected():
            with blame("swag.rank"):
                check_memory(plan.member_bytes, psutil.virtual_memory().total, plan.rank)
        with self.folder.claimed(experiment, data.describe()), self._cleanup:
            sizes = ", ".join(f"{data.rows(split):,} {split}" for split in data.splits)
            names = textwrap.shorten(", ".join(data.classes), 40, placeholder=" ...")
            self.display.note(
                f"{experiment.model.name} on {len(data.classes)} classes ({names}): {sizes}"
            )
            for note in [*data.notes, *plan.notes]:
                self.display.note(note)
            try:
                yield self
            except (KeyboardInterrupt, SystemExit):
                self.display.note("Interrupted: the same command resumes")
                raise
            except Exception:
                with suppress(OSError):
                    self.display.log(traceback.format_exc())
                raise

    def train_members(self, rates: dict[str, float]) -> None:
        """Reuse what fits, SWAG tails at `rates` too, and train the plan's other phases."""
        for note in adopt(self.plan, self.folder, rates):
            self.display.note(note)
        if untrained := self.untrained():
            workplace = self.workplace
            from orchestrator.distributed.coordinator import Coordinator

            Coordinator(workplace).train(untrained)
        else:
            self.display.note(f"Every member has its phases: {', '.join(self.plan.recipes)}")

    def untrained(self) -> list[int]:
        members = range(self.plan.experiment.ensemble.members)
        return [m for m in members if self.folder.missing_phases(m, self.plan.recipes)]

    @cached_property
    def workplace(self) -> "Workplace":
        """Start Ray and hand it the data, once. Modules that import Ray are loaded after this."""
        self._cleanup.enter_context(runtime.ray_session())
        from orchestrator.distributed.workplace import Workplace

        return Workplace(self.plan, self.data, self.folder, self.display)
