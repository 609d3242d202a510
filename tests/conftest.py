import atexit
import gc
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# PyTorch and pandas leave a million objects, which Python would otherwise keep scanning.
gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)
# Other processes get the same from `startup/sitecustomize.py`. An embedded Ray passes on sys.path.
_startup = str(Path(__file__).with_name("startup"))
sys.path.append(_startup)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _startup]))
# No test cuts the power, so none needs to wait for the disk.
os.fsync = lambda descriptor: None
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Ray lowers its workers' priority, so the other test process would starve them.
os.environ.setdefault("RAY_worker_niceness", "0")
# These files start first, so that the two test processes finish at about the same time.
LONGEST_FILES = ["test_nodes.py", "test_pool.py", "test_runtime.py", "test_on_ray.py"]

# As in a worker: the number of threads decides how sums round. PyTorch reads this on import, which
# this file puts off, since xdist's controller would keep both test processes waiting for it.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# No test, and no process that it starts, may reach AWS, whatever the developer has configured.
# Until a fixture starts a server, S3 is a port that is ours but refuses connections.
_closed_port = socket.socket()
_closed_port.bind(("127.0.0.1", 0))
atexit.register(_closed_port.close)
for _name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[_name]
os.environ.update(
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{_closed_port.getsockname()[1]}",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    FSSPEC_CONFIG_DIR=os.devnull,
)


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request):
    import torch

    return torch.device(request.param)


def pytest_itemcollected(item):
    if item.get_closest_marker("slow_cases") and any(item.callspec.indices.values()):
        item.add_marker("slow")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    order = {name: index for index, name in enumerate(LONGEST_FILES)}
    last = len(order)
    # The files of `members` are the shortest, and come last.
    items.sort(key=lambda item: (order.get(item.path.name, last), "/members/" in item.nodeid))


def pytest_collection_finish():
    import torch

    torch.set_num_threads(1)  # In case a plugin imported it before this file.
    gc.freeze()


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("needs torch.jit.script")
