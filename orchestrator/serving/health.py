"""Find out whether the model can still answer, by predicting an example between batches."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.serving.batching import Batcher

# The example is predicted again after this long without an answer, or later if it is slow.
FRESH_SECONDS, IDLE_SHARE = 5, 0.05
# A check waits this long for the example, and then reports the outcome before it.
WAIT_SECONDS = 0.05
# The model hangs if a batch takes this long, and ten times what the largest request should.
HUNG_SECONDS = 60


class Health:
    """Tracks whether the model answers, from the outcomes of requests and of `example`.

    The example runs in the first batcher's thread. `most_rows` is the largest request's size.
    """

    def __init__(
        self, example: Callable[[], object], batchers: Sequence[Batcher[Any, Any]], most_rows: int
    ) -> None:
        self._example, self._batchers, self._thread = example, batchers, batchers[0].thread
        start = time.monotonic()
        example()
        seconds = time.monotonic() - start
        self._fresh = max(FRESH_SECONDS, seconds / IDLE_SHARE)
        self._hung = max(HUNG_SECONDS, 10 * most_rows * seconds)
        self._trial: asyncio.Future[None] | None = None
        self._started = start
        self.confirm()

    def confirm(self) -> None:
        """Record that the model has answered."""
        self._failure, self._answered = "", time.monotonic()

    def doubt(self) -> None:
        """Record that a prediction failed, which may be the fault of its inputs."""
        self._answered = -math.inf

    async def problem(self) -> str:
        """Say why the model cannot answer, or return ""."""
        began = [one.busy_since for one in self._batchers]
        began += [self._started] if self._trial and not self._trial.done() else []
        if time.monotonic() - min(began) > self._hung:
            return f"the model has not answered in {self._hung:,.0f} seconds"
        if not self._trial or self._trial.done():
            if time.monotonic() - self._answered < self._fresh:
                return ""
            self._started = time.monotonic()
            self._trial = asyncio.get_running_loop().run_in_executor(self._thread, self._try)
            await asyncio.wait([self._trial], timeout=WAIT_SECONDS)
        return self._failure

    def _try(self) -> None:
        try:
            self._example()
        except Exception as error:
            if not self._failure:
                logging.getLogger(__name__).exception("The model cannot answer")
            # /health needs no token, so the error's text stays in the log.
            self._failure = f"the model cannot answer ({type(error).__name__}); see the log"
            self.doubt()
        else:
            self.confirm()
