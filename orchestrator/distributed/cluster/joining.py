"""Join an existing Ray cluster, or explain in one line why that fails."""

import ipaddress
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from members.errors import InputError, MultiswagError
from orchestrator.distributed.cluster import runtime

PACKAGES = [
    str(Path(__file__).parents[3] / name) for name in ("members", "multiswag", "orchestrator")
]
CONNECT_SECONDS = 10
TOKEN_ADVICE = (
    "put the cluster's token in RAY_AUTH_TOKEN or ~/.ray/auth_token, or set RAY_AUTH_MODE=disabled "
    "if it uses none"
)


def in_job() -> bool:
    """Whether the Jobs API started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextmanager
def joined(address: str) -> Iterator[None]:
    """Connect for the block. Outside a job, workers are sent this driver's copy of multiswag."""
    runtime.check_platform()
    if any(mark in address for mark in "/@?"):  # It may hold a secret, so it is not repeated.
        raise InputError(
            "--address takes the head's HOST:PORT (usually 6379) or auto, on a node of the "
            "cluster, and no URL; from another machine use `multiswag submit`"
        )
    with ExitStack() as stack:
        stack.enter_context(runtime.ray_variables(runtime.longer_timeouts() | runtime.QUIET))
        import ray
        from ray.exceptions import AuthenticationError

        from orchestrator.distributed.output import quiet_ray

        try:
            address = _resolved(address)
            if _is_on_loopback(address):
                stack.enter_context(runtime.ray_variables(runtime.LOOPBACK))
            environment = None if in_job() else {"py_modules": PACKAGES, "excludes": ["*.pyc"]}
            stack.callback(ray.shutdown)
            ray.init(
                address, runtime_env=environment, log_to_driver=True, logging_level=logging.ERROR
            )
        except AuthenticationError as error:
            raise InputError(f"{address} wants a token, or another: {TOKEN_ADVICE}") from error
        except MultiswagError:
            raise
        except Exception as error:  # Ray's errors here have no common class.
            cause = runtime.cause_of(error.__cause__ or error)
            if runtime.is_timeout(error):
                raise MultiswagError(
                    f"{address} did not answer in time ({cause}): check that it is the head's "
                    "port (usually 6379), and if the cluster is busy, run the same command again"
                ) from error
            raise InputError(
                f"cannot join {address}: {cause} (the driver must be on a node of the cluster, "
                "with its Ray and Python; from another machine use `multiswag submit`)"
            ) from error
        with quiet_ray():
            yield


def _resolved(address: str) -> str:
    """Resolve `auto`, and check that the address answers. Ray would retry for minutes."""
    from ray._private.services import get_ray_address_from_environment

    if address == "auto":
        address = get_ray_address_from_environment(address, None)
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or len(port) > 5 or int(port) > 65535:
        raise InputError(f"--address takes the head's HOST:PORT or auto; got '{address}'")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(f"no Ray cluster answers at {address}: {error}") from error
    return address


def _is_on_loopback(address: str) -> bool:
    """Whether all nodes are on loopback, so that Ray need not look up a network address."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    ensure_token_if_auth_enabled(create_token_if_missing=False)
    client = GcsClient(address=address)
    nodes = client.get_all_node_info(timeout=CONNECT_SECONDS).values()
    return all(is_loopback(node.node_manager_address) for node in nodes)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
