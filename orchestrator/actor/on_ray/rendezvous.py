"""Connect a member's workers over loopback if they share a machine, and else over Ray's network.

By itself PyTorch's store listens on every interface, and gloo on the hostname's address, which on
Debian and Ubuntu is often 127.0.1.1.
"""

import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import ray
from ray.train.torch import TorchConfig
from torch import distributed

# The first worker keeps the store for as long as it lives.
_stores: list[distributed.TCPStore] = []


def open_store(address: str) -> int:
    """Start the store in which the workers find each other, and return its port."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    door = socket.create_server((address, 0), family=family)
    port: int = door.getsockname()[1]
    _stores.append(
        distributed.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=door.detach()
        )
    )
    return port


def join(addresses: list[str], port: int, rank: int, seconds: float) -> None:
    for name, found in psutil.net_if_addrs().items():
        if any(one.address == addresses[rank] for one in found):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
    timeout = timedelta(seconds=seconds)
    store = distributed.TCPStore(addresses[0], port, timeout=timeout)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=len(addresses), timeout=timeout
    )


class PrivateRendezvous(TorchConfig):
    @property
    def backend_cls(self) -> Any:
        base: Any = super().backend_cls

        class Backend(base):
            def on_start(self, worker_group: Any, backend_config: Any) -> None:
                addresses = worker_group.execute(ray.util.get_node_ip_address)
                if len(set(addresses)) == 1:
                    addresses = ["127.0.0.1"] * len(addresses)
                port = worker_group.execute_single(0, open_store, addresses[0])
                joining = [
                    worker_group.execute_single_async(
                        rank, join, addresses, port, rank, backend_config.timeout_s
                    )
                    for rank in range(len(addresses))
                ]
                ray.get(joining)

        return Backend
