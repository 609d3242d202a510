"""Short jobs that act on the head for the client, and answer in their output."""

import json
import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from members.errors import InputError, MultiswagError
from orchestrator.devices import to_stderr
from orchestrator.distributed.failures import last_line
from orchestrator.distributed.jobs.client import MOST_RESENDS, POLL_SECONDS, Jobs, SubmittedJob
from orchestrator.distributed.jobs.needs import needs

T = TypeVar("T")

_ANSWER = "multiswag answers: "


class _Lost(Exception):
    """The errand's job is gone, so the errand must start again."""


def answer(value: Any) -> None:
    """On the head, send a value to the client."""
    print(_ANSWER + json.dumps(value), flush=True)


class Errand:
    """The client's side of a job that calls `function` on the head, with its own `name` too."""

    def __init__(self, jobs: Jobs, function: Callable[..., None], **arguments: Any) -> None:
        self._jobs, self._function, self._arguments = jobs, function, arguments

    def run(self, talk: Callable[["Errand"], T]) -> T:
        """Start the job, and return what `talk` makes of it. Both are repeated if it is lost."""
        jobs, function = self._jobs, self._function
        spec = needs(jobs.dashboard, "", None, [self._arguments.get("storage") or ""])
        spec["function"] = f"{function.__module__}:{function.__name__}"
        for _ in range(1 + MOST_RESENDS):
            self.name, self._answers = f"multiswag-{function.__name__}-{secrets.token_hex(4)}", 0
            spec["arguments"] = self._arguments | {"name": self.name}
            try:
                jobs.dashboard.patiently(partial(jobs.start, self.name, spec, {}, {}, []))
                return talk(self)
            except _Lost:
                to_stderr(f"The head has lost {self.name}, which is started again")
            finally:
                with suppress(MultiswagError):  # It also ends by itself.
                    jobs.ask_to_stop(self.name)
        raise MultiswagError(f"the head lost {self.name} and {MOST_RESENDS} such jobs before it")

    def next_answer(self) -> Any:
        patiently = self._jobs.dashboard.patiently
        while True:
            job, output = patiently(self._state)
            answers = re.findall(rf"^{_ANSWER}(.*)\n", output, re.MULTILINE)
            if len(answers) > self._answers:
                self._answers += 1
                return json.loads(answers[self._answers - 1])
            if job.ended:
                raise _failure(job, output)
            time.sleep(POLL_SECONDS)

    def request(self, method: str, endpoint: str, **options: Any) -> bytes:
        """Make a request that is of use only while the job runs."""

        def attempt() -> bytes:
            job, output = self._state()
            if job.ended:
                raise _failure(job, output)
            if (response := self._jobs.dashboard.request(method, endpoint, **options)) is None:
                raise _Lost
            return response.content

        return self._jobs.dashboard.patiently(attempt)

    def upload(self, package: str, content: bytes) -> None:
        """Put a package into Ray's store, for the job to take."""
        self._jobs.dashboard.patiently(partial(self._jobs.dashboard.pin, package))
        self.request("PUT", f"/api/packages/gcs/{package}", data=content)

    def _state(self) -> tuple[SubmittedJob, str]:
        if not (job := self._jobs.get(self.name)) or job.was_lost:
            raise _Lost
        return job, self._jobs.logs(self.name)


def _failure(job: SubmittedJob, output: str) -> Exception:
    if job.state == "succeeded":  # It has stopped waiting for the client.
        return _Lost()
    if job.exit_status not in (1, 2):
        return MultiswagError(f"{job.name} has {job.state} ({job.cause})")
    errors = re.findall(r"^error: (.*)", output, re.MULTILINE)
    kind = InputError if job.exit_status == 2 else MultiswagError
    return kind(errors[-1] if errors else f"{job.name} failed on the head: {last_line(output)}")
