import pytest

from members.errors import InputError
from orchestrator.distributed.placement import Placement, fit
from orchestrator.settings.sections import Resources

LAPTOP = {"CPU": 8, "memory": 16e9}
SERVER = {"CPU": 16, "GPU": 2, "memory": 64e9}


@pytest.mark.parametrize(
    ("settings", "memory", "nodes", "expected"),
    [
        ({}, 1e9, [LAPTOP], Placement(8, 1, 0)),
        ({"workers": 3}, 1e9, [LAPTOP], Placement(3, 1, 0)),
        ({"cpus_per_member": 3}, 1e9, [LAPTOP, LAPTOP], Placement(4, 3, 0)),
        ({}, 5e9, [LAPTOP], Placement(3, 1, 0)),
        ({}, 1e9, [LAPTOP, SERVER], Placement(2, 1, 1)),
        ({"gpus_per_member": 0}, 1e9, [SERVER], Placement(16, 1, 0)),
        ({"gpus_per_member": 0.4}, 1e9, [SERVER], Placement(4, 1, 0.4)),
        ({"gpus_per_member": 0.2}, 1e9, [SERVER], Placement(10, 1, 0.2)),
    ],
)
def test_slots_are_what_fits_on_each_node(settings, memory, nodes, expected):
    assert fit(Resources(**settings), memory, nodes) == expected


@pytest.mark.parametrize("settings", [{"gpus_per_member": 1}, {"cpus_per_member": 9}])
def test_a_request_that_no_node_meets_names_what_is_asked_and_what_exists(settings):
    with pytest.raises(
        InputError, match=r"asks for (1 CPU and 1|9 CPU and 0) GPU.*8 CPU and 0 GPU"
    ):
        fit(Resources(**settings), 1e9, [LAPTOP, LAPTOP])
