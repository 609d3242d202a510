import os
from types import SimpleNamespace

import psutil
import pytest

from orchestrator.actor.on_ray import rendezvous


@pytest.mark.parametrize(
    ("other", "given", "store", "interface"),
    [
        ("192.0.2.8", {}, "192.0.2.7", "eth1"),
        ("192.0.2.8", {"GLOO_SOCKET_IFNAME": "ib0"}, "192.0.2.7", "ib0"),
        ("192.0.2.7", {}, "127.0.0.1", "lo"),
    ],
)
def test_workers_meet_on_loopback_or_else_on_rays_interface(
    monkeypatch, other, given, store, interface
):
    addresses = {"lo": "127.0.0.1", "eth1": "192.0.2.7", "docker0": "192.0.2.1"}
    interfaces = {name: [SimpleNamespace(address=one)] for name, one in addresses.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    monkeypatch.setattr("ray.get", list)
    monkeypatch.setattr(os, "environ", dict(given))
    opened, joined = [], []
    monkeypatch.setattr(rendezvous, "open_store", opened.append)
    monkeypatch.setattr("torch.distributed.TCPStore", lambda host, *_, **__: joined.append(host))
    monkeypatch.setattr("torch.distributed.init_process_group", lambda *_, **__: None)
    workers = SimpleNamespace(execute=lambda _: ["192.0.2.7", other])
    workers.execute_single = workers.execute_single_async = lambda _, call, *args: call(*args)
    config = rendezvous.PrivateRendezvous(backend="gloo")
    config.backend_cls().on_start(workers, config)
    assert (opened, joined) == ([store], [store, store])
    assert os.environ["GLOO_SOCKET_IFNAME"] == interface


def test_the_store_listens_on_its_address_alone(monkeypatch):
    monkeypatch.setattr(rendezvous, "_stores", [])
    port = rendezvous.open_store("127.0.0.1")
    sockets = psutil.Process().net_connections()
    doors = [one.laddr for one in sockets if one.status == "LISTEN" and one.laddr.port == port]
    assert doors == [("127.0.0.1", port)]
