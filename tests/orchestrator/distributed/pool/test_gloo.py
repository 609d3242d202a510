import os
from types import SimpleNamespace

import pytest

from orchestrator.distributed.pool import gloo


@pytest.mark.parametrize(("given", "used"), [({}, "eth1"), ({"GLOO_SOCKET_IFNAME": "ib0"}, "ib0")])
def test_each_worker_names_the_interface_of_its_ray_address_before_gloo_starts(
    monkeypatch, given, used
):
    addresses = {"lo": "127.0.0.1", "eth1": "192.0.2.7", "docker0": "192.0.2.1"}
    interfaces = {name: [SimpleNamespace(address=one)] for name, one in addresses.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "192.0.2.7")
    monkeypatch.setattr(os, "environ", dict(given))
    config, seen = gloo.GlooConfig(backend="gloo"), []
    backend = config.backend_cls
    monkeypatch.setattr(backend.__base__, "on_start", lambda *_: seen.append(dict(os.environ)))
    backend().on_start(SimpleNamespace(execute=lambda function: function()), config)
    assert seen == [{"GLOO_SOCKET_IFNAME": used}]
