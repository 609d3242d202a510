"""Run the service as Ray Serve replicas, from `multiswag serve --address` or a `RayService`."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch
from ray import serve
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve import metrics
from ray.serve._private import replica
from ray.serve.exceptions import RayServeException

from members import MultiswagError, Predictor
from members.deploy.bundle import Bundle, opener_of
from members.errors import InputError, first_line
from orchestrator.distributed.cluster import runtime
from orchestrator.distributed.cluster.devices import claim_device
from orchestrator.distributed.driver_proxy import beside_driver
from orchestrator.distributed.failures import last_line
from orchestrator.serving.answers import model_name
from orchestrator.serving.inputs import reader_for
from orchestrator.serving.metrics import ServiceMetrics
from orchestrator.serving.options import DRAIN_SECONDS, TOKEN_VARIABLE, Options, token_digest
from orchestrator.serving.server import MOST_CONNECTIONS, on_ending
from orchestrator.serving.versions import (
    POLL_SECONDS,
    Swapping,
    Versions,
    WatchedFolder,
    following,
    replacement,
    say,
)

NAME = "multiswag"
# An access log would repeat whatever a client puts in a URL, such as its token.
LOGGING = {"enable_access_log": False, "log_level": "WARNING"}


class Replica:
    """One copy of the service. `load` gives the versions on a device, and `options` the limits."""

    def __init__(self, load: Callable[[Any], Versions], options: Callable[[], Options]) -> None:
        _listen_on_own_address()
        device = claim_device(_own_cpus())
        # cuDNN would tune itself again for each new size of batch.
        torch.backends.cudnn.benchmark = False
        name = serve.get_replica_context().replica_id.unique_id
        self._app = following(load(device), options(), name)
        self._gauges: dict[str, metrics.Gauge] = {}
        self._published: set[tuple[str, tuple[tuple[str, str], ...]]] = set()

    def __serve_build_asgi_app__(self) -> Swapping:
        return self._app

    async def check_health(self) -> None:
        """Check the model, and publish the metrics. Ray replaces the replica if this raises."""
        with self._app.held() as app:
            await app.state.service.health()
            await app.state.service.measure_drift()
            self._publish(app.state.service.measured)

    def _publish(self, measured: ServiceMetrics) -> None:
        """Copy the metrics to Ray's, which has those of all replicas and labels them itself."""
        values = {}
        for one in (sample for family in measured.collect() for sample in family.samples):
            if one.name.startswith("multiswag_") and not one.name.endswith("_created"):
                labels = tuple(pair for pair in one.labels.items() if pair[0] != "replica")
                values[one.name, labels] = one.value
        self._published |= values.keys()
        for name, labels in self._published:
            if name not in self._gauges:
                keys: Any = tuple(dict(labels))
                self._gauges[name] = metrics.Gauge(name, tag_keys=keys)
            # A measure that no longer drifts has no sample.
            self._gauges[name].set(values.get((name, labels), 0), dict(labels))


def _listen_on_own_address() -> None:
    """Keep the port that Ray Serve opens after `Replica.__init__` off the other interfaces.

    Ray has no setting for this. The port checks Ray's token either way.
    """
    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)


def _own_cpus() -> float:
    return ray.get_runtime_context().get_assigned_resources().get("CPU", 1)


def _deployment(queue: int, **options: Any) -> Any:
    # Ray counts a body that is still arriving, so its limit is higher than the replica's own.
    return serve.deployment(serve.ingress()(Replica)).options(
        name="predictor",
        max_ongoing_requests=queue + MOST_CONNECTIONS,
        max_queued_requests=queue,
        health_check_period_s=2,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=LOGGING,
        **options,
    )


def build(arguments: Mapping[str, Any]) -> Any:
    """Build the application of a Serve config. Each replica opens `model` on its own node.

    The other arguments are `trust_code`, `abstain`, `max_body_mb`, `max_queue` and `open`. The
    token comes from the replica's environment, and only `open: true` serves without one.
    """
    known = ("model", "trust_code", "abstain", "max_body_mb", "max_queue", "open")
    if "model" not in arguments or arguments.keys() - known:
        raise InputError(f"args must have model, and may have {', '.join(known[1:])}")
    body_bytes = int(arguments.get("max_body_mb", Options.body_bytes / 1e6) * 1e6)
    limits = Options(body_bytes, int(arguments.get("max_queue", Options.queue)))
    trusted, abstain = arguments.get("trust_code") is True, arguments.get("abstain")

    def load(device: Any) -> Versions:
        opened = partial(Predictor.load, trust_code=trusted, device=device, abstain=abstain)
        return WatchedFolder(Path(arguments["model"]), opened)

    def options() -> Options:
        if not (digest := token_digest()) and arguments.get("open") is not True:
            raise InputError(
                f"the service has no token: set {TOKEN_VARIABLE} on the replicas' nodes, or add "
                "`open: true` to args to let anyone who can reach it use it"
            )
        return replace(limits, token_digest=digest)

    return _deployment(limits.queue).bind(load, options)


def serve_replicas(
    bundle: Bundle,
    weights: dict[str, bytes],
    versions: Versions,
    options: Options,
    address: tuple[str, int],
    replicas: int,
    gpus: int,
    announce: Callable[[], None],
) -> None:
    """Serve on the head's `address` until SIGTERM or Ctrl-C, then finish what was accepted.

    `weights` moves to Ray's object store, for each replica that starts later, and is left empty.
    So does each later one of the `versions`, once it has passed its checks here.
    """
    _check_room(replicas, gpus)
    own_node = beside_driver()
    latest: Any = ray.remote(_Latest).options(num_cpus=0, scheduling_strategy=own_node).remote()
    ray.get(latest.put.remote([ray.put((bundle, weights))]))
    weights.clear()

    def offer_new(old: Bundle) -> Bundle:
        try:
            if new := replacement(versions, old):
                new.predict_encoded(reader_for(new.bundle).encoded_example())
                latest.put.remote([ray.put((new.bundle, new.weight_contents()))])
                say(f"Sending {model_name(new.bundle)} to the replicas")
                return new.bundle
        except Exception as error:  # A user's network can raise anything.
            say(f"Keeping {model_name(old)}, since the new version fails: {first_line(error)}")
        return old

    load = partial(_Sent, latest)
    resources = {"num_cpus": 1, "num_gpus": min(gpus, 1)}
    deployment = _deployment(options.queue, num_replicas=replicas, ray_actor_options=resources)
    ending = threading.Event()
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    if _is_running():
        raise InputError(
            "Ray Serve runs on this cluster already, with a host and port of its own: stop it with "
            "`serve shutdown`, or add this predictor to its config as in cluster/rayservice.yaml"
        )
    try:
        try:
            http = {"host": address[0], "port": address[1]}
            serve.start("HeadOnly", http, logging_config=LOGGING)
            serve.run(deployment.bind(load, lambda: options), name=NAME)
        except (RuntimeError, RayServeException, ray.exceptions.RayError) as error:
            cause = runtime.cause_of(Exception(last_line(error)))
            raise MultiswagError(f"Ray Serve could not start the service: {cause}") from error
        with on_ending(ending.set):
            announce()
            while not ending.wait(POLL_SECONDS):
                bundle = offer_new(bundle)
            serve.delete(NAME)
    finally:
        serve.shutdown()


@dataclass
class _Sent:
    """The `Versions` that the driver has put in the object store."""

    latest: Any
    device: Any
    seen: object = None

    def __call__(self) -> Predictor | None:
        if (stored := ray.get(self.latest.get.remote())[0]).hex() == self.seen:
            return None
        self.seen = stored.hex()
        bundle, files = ray.get(stored)
        # The driver has loaded it already, so any code in it was trusted.
        return Predictor(opener_of(files), True, None, self.device, bundle)


class _Latest:
    """Names the newest version's object. It is in a list, or Ray would send the object itself."""

    def put(self, stored: list[Any]) -> None:
        self._stored = stored

    def get(self) -> list[Any]:
        return self._stored


def _is_running() -> bool:
    return any(one["namespace"] == "serve" for one in ray.util.list_named_actors(True))


def _check_room(replicas: int, gpus: int) -> None:
    """Raise if the cluster cannot hold the replicas, since Ray Serve would wait for ever."""
    kind = "GPU" if gpus else "CPU"
    if replicas > (free := int(ray.available_resources().get(kind, 0))):
        raise InputError(
            f"--replicas: each takes a {kind}, and the cluster has {free} free; got {replicas}"
        )
