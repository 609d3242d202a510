"""Make gloo use the network interface that Ray uses.

By itself gloo advertises the hostname's address, which on Debian and Ubuntu is often 127.0.1.1.
"""

import os
from typing import Any

import psutil
import ray
from ray.train.torch import TorchConfig


def name_interface() -> None:
    address = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == address for one in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


class GlooConfig(TorchConfig):
    @property
    def backend_cls(self) -> Any:
        base: Any = super().backend_cls

        class Backend(base):
            def on_start(self, worker_group: Any, backend_config: Any) -> None:
                worker_group.execute(name_interface)
                super().on_start(worker_group, backend_config)

        return Backend
