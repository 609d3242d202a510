"""Requests to a cluster's dashboard. Each has a timeout, and a lost head can be waited for."""

import io
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from members.ambient import variables
from members.errors import InputError, MultiswagError
from members.redaction import redacted_settings
from orchestrator.devices import to_stderr
from orchestrator.distributed.cluster.joining import CONNECT_SECONDS, TOKEN_ADVICE
from orchestrator.distributed.failures import last_line
from orchestrator.locations import is_uri

T = TypeVar("T")

# The longest silence within a request.
ANSWER_SECONDS = 25
# How long a lost head is waited for, and how often it is tried.
WAIT_SECONDS, RETRY_SECONDS = 3600, 3
NOISY_LOGGERS = (
    "dashboard.modules.dashboard_sdk",
    "dashboard.modules.job.sdk",
    "_private.runtime_env.packaging",
)
_SILENCE = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
    ConnectionError,
)


class Unreachable(MultiswagError):
    """The head does not answer, or cannot serve a request just now."""


class _Client(JobSubmissionClient):
    """Ray's client, whose own requests have no timeout."""

    def _do_request(self, method: str, endpoint: str, **options: Any) -> requests.Response:
        if options.get("data"):  # Bytes would have to be sent whole within the timeout.
            options["data"] = io.BytesIO(options["data"])
        timeout = CONNECT_SECONDS, ANSWER_SECONDS
        response: requests.Response = super()._do_request(
            method, endpoint, timeout=timeout, **options
        )
        if response.status_code >= 500:  # The head is starting or ending, or a proxy has lost it.
            raise Unreachable(
                f"the Jobs API at {self._address} failed with status {response.status_code}: "
                f"{last_line(response.text):.300}"
            )
        return response


class Dashboard:
    """A connection to a head. Ray's client reads and sends the token, so this never holds it."""

    def __init__(self, address: str) -> None:
        url = (address if is_uri(address) else f"http://{address}").rstrip("/")
        self.address: str = redacted_settings(url)
        self.outages = 0
        if not _is_web_address(url):
            raise InputError(
                f"--address takes the dashboard's http://HOST:8265; got {self.address!r}"
            )
        for name in NOISY_LOGGERS:
            logging.getLogger(f"ray.{name}").setLevel(logging.ERROR)
        # Ray's client prefers the environment's address to the one given.
        with self.plain_errors(), variables({"RAY_API_SERVER_ADDRESS": url}):
            # A wrong address is named before a missing token.
            requests.get(f"{url}/api/version", timeout=CONNECT_SECONDS)
            try:
                self.client = _Client(url)
            except (requests.exceptions.InvalidHeader, UnicodeEncodeError):  # They quote the token.
                raise InputError(
                    f"the token is not one line of plain text: {TOKEN_ADVICE}"
                ) from None
            except (ValueError, KeyError, TypeError, RuntimeError) as error:
                raise InputError(
                    f"what answers at {self.address} is not a Ray dashboard"
                ) from error
        self.ray_version: str | None = self.client._server_ray_version

    def request(self, method: str, endpoint: str, **options: Any) -> requests.Response | None:
        """Return the response, or None if the dashboard has no such thing."""
        with self.plain_errors():
            response = self.client._do_request(method, endpoint, **options)
            if response.status_code == 404:
                return None
            response.raise_for_status()
            return response

    def pin(self, package: str) -> None:
        """Have Ray keep a package for ten minutes, and then delete it unless a job uses it."""
        self.request("GET", f"/api/packages/gcs/{package}")

    def patiently(self, action: Callable[[], T]) -> T:
        """Repeat a short action until the head answers. Say once that it is lost, and once back."""
        deadline = None
        while True:
            try:
                result = action()
                break
            except Unreachable as error:
                if deadline is None:
                    deadline, self.outages = time.monotonic() + WAIT_SECONDS, self.outages + 1
                    to_stderr(
                        f"The head at {self.address} does not answer: waiting up to "
                        f"{WAIT_SECONDS / 60:g} minutes for it"
                    )
                elif time.monotonic() > deadline:
                    raise Unreachable(
                        f"gave up after {WAIT_SECONDS / 60:g} minutes: {error}"
                    ) from error
                time.sleep(RETRY_SECONDS)
        if deadline is not None:
            to_stderr("The head answers again")
        return result

    @contextmanager
    def plain_errors(self) -> Iterator[None]:
        """Give the failures of `client` as one line each."""
        try:
            yield
        except MultiswagError:
            raise
        except AuthenticationError as error:
            # Ray's own text may quote the server's, so none of it is shown.
            raise InputError(
                f"{self.address} needs a token that it knows: {TOKEN_ADVICE}"
            ) from error
        except _SILENCE as error:
            raise Unreachable(
                f"no Ray dashboard answers at {self.address} ({type(error).__name__}): check the "
                "address, its port (usually 8265) and any tunnel to it"
            ) from error
        except (RuntimeError, requests.RequestException) as error:
            last = last_line(error)
            raise MultiswagError(f"the Jobs API at {self.address} failed: {last:.300}") from error


def _is_web_address(address: str) -> bool:
    try:
        requests.Request("GET", address).prepare()
        (urlsplit(address).hostname or "").encode("idna")
    except ValueError:
        return False
    return address.startswith(("http://", "https://"))
