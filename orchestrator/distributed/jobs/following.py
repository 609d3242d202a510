"""Show a job's output until it ends, across any breaks in the connection to its head."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import TextIO

import aiohttp

from members.errors import MultiswagError
from members.redaction import redacted
from orchestrator.distributed.jobs.client import POLL_SECONDS, Jobs, SubmittedJob

# After this long without output, the head is asked about the job: the stream has no heartbeat.
QUIET_SECONDS = 10
# A stream that has been quiet this many times in a row is opened anew. A router may have cut it.
MOST_QUIET = 30


class Follower:
    def __init__(self, jobs: Jobs, name: str, screen: TextIO) -> None:
        self._jobs, self._name, self._screen = jobs, name, screen
        self._state = partial(jobs.dashboard.patiently, partial(jobs.get, name))
        self._shown = 0

    def follow(self) -> SubmittedJob | None:
        """Return the job once it has ended, or None if the head has forgotten it."""
        while (job := self._state()) and not job.ended:
            try:
                asyncio.run(self._stream())
            except (aiohttp.ClientError, OSError, RuntimeError) as error:
                if isinstance(error, BrokenPipeError):  # The screen's reader has gone.
                    raise
                if self._state():  # Some proxies pass no streams.
                    self._catch_up()
                    time.sleep(QUIET_SECONDS / 5)
            time.sleep(POLL_SECONDS)
        if job and not self._catch_up() and self._state():
            self._catch_up()
        return job

    async def _stream(self) -> None:
        """Show the output as it comes. Return when the stream ends, or can no longer be trusted."""
        dashboard, start, quiet = self._jobs.dashboard, 0, 0
        with dashboard.plain_errors():
            texts, outages = dashboard.client.tail_job_logs(self._name), dashboard.outages
        coming = asyncio.ensure_future(anext(texts, None))
        while quiet < MOST_QUIET:
            if (await asyncio.wait([coming], timeout=QUIET_SECONDS))[0]:
                if (text := coming.result()) is None:
                    return
                self._show(text, start)
                coming = asyncio.ensure_future(anext(texts, None))
                start, quiet = start + len(text), 0
            elif not (job := self._state()) or job.ended or dashboard.outages != outages:
                return
            else:
                quiet += 1

    def _catch_up(self) -> bool:
        """Show what is new in the whole log, if that can be read. It is lost with its node."""
        with suppress(MultiswagError):
            self._show(self._jobs.logs(self._name), 0)
            return True
        return False

    def _show(self, text: str, start: int) -> None:
        """Print the unseen part of a text that begins at that place in the log."""
        # Ray's own lines may quote the URL of a package.
        print(redacted(text[max(self._shown - start, 0) :]), end="", file=self._screen, flush=True)
        self._shown = max(self._shown, start + len(text))
