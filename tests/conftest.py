import gc
import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# PyTorch and pandas leave a million objects, which Python would otherwise keep scanning.
gc.set_threshold(50_000, 20, 20)
# Ray lowers its workers' priority, so the other test process would starve them.
os.environ.setdefault("RAY_worker_niceness", "0")
# These files start first, so that the two test processes finish at about the same time.
LONGEST_FILES = ["test_nodes.py", "test_pool.py", "test_runtime.py", "test_search.py"]

# As in a worker: the number of threads decides how sums round.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    order = {name: index for index, name in enumerate(LONGEST_FILES)}
    last = len(order)
    # The files of `members` are the shortest, and come last.
    items.sort(key=lambda item: (order.get(item.path.name, last), "/members/" in item.nodeid))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
