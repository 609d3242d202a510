"""The interface that each engine implements."""

from typing import Protocol

from orchestrator.coordinator.training import Training
from orchestrator.evaluator.sharding import ShardedWork
from orchestrator.planning.plan import Plan
from orchestrator.search.trials import Search


class Executor(Protocol):
    """Decides where work runs. Each argument says what is to do, and handles its own results."""

    def use(self, plan: Plan) -> None:
        """Give later work another plan, for the same network and data. Workers are kept."""

    def train(self, training: Training) -> None:
        """Train every waiting member."""

    def run_shards(self, work: ShardedWork) -> None:
        """Compute every shard of predictions, candidates' scores or loss surfaces."""

    def run_trials(self, search: Search) -> None:
        """Run a search's trials, until none is left or its time is up."""

    def shut_down(self) -> None:
        """Stop the workers and free their memory. Later work starts new ones."""
