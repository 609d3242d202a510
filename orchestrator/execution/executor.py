"""The interface that each engine implements."""

from typing import Protocol

from orchestrator.execution.search import Search
from orchestrator.execution.sharding import ShardedWork
from orchestrator.execution.training import Training


class Executor(Protocol):
    """Decides where work runs. Each argument says what is to do, and handles its own results."""

    def train(self, training: Training) -> None:
        """Train every waiting member."""

    def run_shards(self, work: ShardedWork) -> None:
        """Compute every shard of an evaluation, or of loss surfaces."""

    def run_trials(self, search: Search) -> None:
        """Run a search's trials, until none is left or its time is up."""

    def shut_down(self) -> None:
        """Stop the workers and free their memory. Later work starts new ones."""
