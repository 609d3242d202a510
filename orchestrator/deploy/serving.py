"""The steps of `multiswag serve`: load the predictor, and run its service here or on Ray."""

import gc
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from members import Predictor
from members.errors import InputError, import_extra
from orchestrator.devices import driver_device, to_stderr
from orchestrator.distributed.cluster import joining, runtime
from orchestrator.serving.options import TOKEN_VARIABLE, Options


def serve(
    model: Path,
    host: str,
    port: int,
    options: Options,
    *,
    is_open: bool = False,
    address: str | None = None,
    replicas: int | None = None,
    trust_code: bool = False,
    device: str | None = None,
    abstain: float | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C. Ray is used only with an `address`."""
    for package in ("fastapi", "uvicorn", "prometheus_client", "python_multipart"):
        import_extra(package, "serve")
    from orchestrator.serving import server
    from orchestrator.serving.versions import WatchedFolder, following

    if replicas and not address:
        raise InputError("--replicas needs a Ray cluster: give its --address")
    if not host or (address and not port):
        raise InputError("--host must not be empty, nor --port 0 with --address")
    if not (options.token_digest or is_open or joining.is_loopback(host)):
        raise InputError(
            f"--host {host} can be reached from other machines, so it needs a token: set "
            f"{TOKEN_VARIABLE} or give --token-file. To let anyone use the service, give --open"
        )
    here = driver_device(device, on_ray=bool(address))
    load = partial(Predictor.load, trust_code=trust_code, device=here, abstain=abstain)
    versions = WatchedFolder(model, load)
    with ExitStack() as stack:
        if not address:
            service = following(versions, options)
            stack.callback(gc.unfreeze)
            door = stack.enter_context(server.bound(host, port))
            server.run(service, door, lambda: _announce(model, host, door.getsockname()[1], ""))
            return
        predictor = versions()
        assert predictor
        _ = predictor.bundle.input_format  # It raises for a predictor that cannot be served.
        if not runtime.connected():
            stack.enter_context(joining.joined(address))
        import_extra("ray.serve", "ray-serve")
        from orchestrator.deploy.on_ray import gpus_to_use
        from orchestrator.distributed.serving import serve_replicas

        count, gpus = replicas or 1, gpus_to_use(device, to_stderr)
        bundle, weights = predictor.bundle, predictor.weight_contents()
        del predictor
        where = f" of the cluster's head, with {count} replica(s)"
        announce = partial(_announce, model, host, port, where)
        serve_replicas(bundle, weights, versions, options, (host, port), count, gpus, announce)


def _announce(model: Path, host: str, port: int, where: str) -> None:
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    print(f"Serving {model} at {url}{where}", flush=True)
    print(f"POST to {url}/predict, as {url}/openapi.json describes. Ctrl-C ends it", flush=True)
