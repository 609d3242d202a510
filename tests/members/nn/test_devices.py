"""The GPU's fast paths against the plain ones. Each test also runs on the CPU."""

import copy
import json
import platform
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from itertools import islice

import pytest
import torch
from torch import nn

from members import SWAG, Mixture, files
from members.ambient import default_state
from members.data.batches import Vectors
from members.data.images import Images
from members.networks import Network
from members.nn.devices import has_room
from members.posteriors import posterior, swag
from members.training import schedules
from members.training.optimizers import TorchOptimizer
from members.training.stacking import stack_of
from members.training.trainer import Recipe, Trainer
from tests.members.cases import HeadFirst, batches, wander


@pytest.mark.parametrize("rule", ["sgd", "adam", "adamw"])
def test_fused_steps_are_the_plain_ones_across_a_restart_and_an_idle_weight(device, rule):
    start, found = {"a": torch.randn(3, 4), "late": torch.randn(5)}, []
    for fused in (False, True):
        weights = {name: one.to(device, copy=True).requires_grad_() for name, one in start.items()}
        state = {}
        for step in range(4):
            optimizer = TorchOptimizer(weights, rule, 0.9, 0.1, fused=fused)
            optimizer.load({entry: value.cpu() for entry, value in state.items()})
            sum(one.sin().sum() for one in list(weights.values())[: step + 1]).backward()
            optimizer.step(0.1, step)
            state = optimizer.state
        found.append(weights)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("room", [True, False])
def test_a_summary_is_the_cpus_and_its_draws_are_the_same_wherever_it_lies(
    device, monkeypatch, room
):
    model, data = HeadFirst(), batches((4,), [8, 8])
    expected = wander(copy.deepcopy(model), 7, rank=3)
    prediction = Mixture([expected]).predict(model.to(device), data[0][0], 3, data)

    for module in (swag, posterior):
        monkeypatch.setattr(module, "has_room", lambda *_: room)
    found = wander(model.to(device), 7, rank=3)
    for part in ("mean", "variance", "deviations"):
        torch.testing.assert_close(getattr(found, part), getattr(expected, part))
    again = Mixture([found]).predict(model, data[0][0], 3, data)
    torch.testing.assert_close(again.mean, prediction.mean, atol=1e-4, rtol=0)
    drawn = posterior.moved_to(found, device).sample_branch(0, None)["head.weight"]
    assert drawn.device == device


def test_snapshots_go_to_the_host_when_the_device_has_no_room(monkeypatch):
    for room, expected in ((True, "meta"), (False, "cpu")):
        monkeypatch.setattr(swag, "has_room", lambda *_, room=room: room)
        moments = SWAG(nn.Linear(2, 2, device="meta"))._new_moments(["bias"])
        moments._start("bias", torch.empty(2, device="meta"))
        assert moments.state()["recent"]["bias"].device.type == expected


def test_bfloat16_training_learns_and_its_checkpoint_comes_back(device, tmp_path):
    inputs = torch.randn(256, 4, device=device)
    data, model = Vectors(inputs, (inputs[:, 0] > 0).long(), 32), HeadFirst().to(device)
    recipe = Recipe(6, partial(schedules.constant, lr=0.02), "adam")
    trainer = Trainer(model, data, recipe, 0, swag=swag.Collector(model, 3), autocast=True)
    assert list(trainer.steps())[-1].loss < 0.25
    (path := tmp_path / "state").write_bytes(files.encode("checkpoint", trainer.live_state(), {}))
    torch.testing.assert_close(files.read(path, "checkpoint")[0], trainer.state(), rtol=0, atol=0)


def test_a_callers_autocast_does_not_change_bfloat16_training(device):
    inputs, found = torch.randn(32, 4, device=device), []
    data, recipe = Vectors(inputs, (inputs[:, 0] > 0).long(), 8), Recipe(2, lambda _: 0.1)
    for callers in (nullcontext(), torch.autocast(device.type)):
        model = Network("mlp", (4,), 2).build(device=device)
        with callers, default_state():
            found.append(list(Trainer(model, data, recipe, 0, autocast=True).steps()))
    assert found[0] == found[1]


@pytest.mark.cuda
def test_a_gpu_has_room_for_little_and_not_for_all_of_its_memory():
    gpu = torch.device("cuda", 0)
    whole = torch.cuda.get_device_properties(gpu).total_memory
    assert (has_room(gpu, 2**20), has_room(gpu, whole)) == (True, False)


@pytest.mark.cuda
@pytest.mark.parametrize("stacked", [1, 2])
@pytest.mark.parametrize("held", ["cuda", "cpu"])
@pytest.mark.parametrize("replays", [False, True])
def test_no_step_within_an_epoch_waits_for_the_gpu(stacked, held, replays):
    pixels = torch.randint(256, (64, 8, 8, 3), dtype=torch.uint8, device=held)
    labels, moments = torch.arange(64, device="cuda") % 2, torch.ones(2, 3, device="cuda")
    rows, recipe = Images(pixels, labels, *moments, 8, "crop_flip"), Recipe(2, lambda _: 1e-4)
    networks = [Network("cnn", (3, 8, 8), 2).build(0, at, "cuda") for at in range(stacked)]
    members = [Trainer(one, rows, recipe, 0, autocast=True, replays=replays) for one in networks]
    trainer = stack_of(members) if stacked > 1 else members[0]
    steps = trainer.steps()
    list(islice(steps, 8))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert [step.loss for step in islice(steps, 7)] == [None] * 7
    finally:
        torch.cuda.set_sync_debug_mode("default")


PROCESS_SETTINGS = """
import json, psutil, resource, sys, torch
from members.inference.draws import CACHE_BYTES, Masked, chunks_of
from members.nn.devices import dedicate_process, keep_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(2**26)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

found = {"plain": [faults() for _ in range(3)][-1]}
keep_freed_memory()
found["kept"] = [faults() for _ in range(3)][-1]

torch.set_num_threads(2)
dedicate_process()
tiny = (torch.full((10**6,), x) / 1e4 for x in (1e-36, 1.0))
found["nonzero"] = [int(one.view(torch.int32).count_nonzero()) for one in tiny]

torch.set_num_threads(1)
features = [torch.ones(2**21) for _ in range(32)][::2]
before = psutil.Process().memory_info().rss
chunk = next(chunks_of(map(Masked, features), CACHE_BYTES))
found["released"] = (before - psutil.Process().memory_info().rss) / 2**23
found["modules"] = list(sys.modules)
"""
TF32 = """
from members.nn.precision import without_tf32

backends = torch.backends
newer = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
older = torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32

def read(switch):
    try:
        return switch()
    except RuntimeError:
        return "mixed"

def settings():
    return [one.fp32_precision for one in newer] + list(map(read, older))

found["tf32"] = []
for change in (
    "",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest'); backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.rnn.fp32_precision = 'ieee'",
):
    exec(change)
    before = settings()
    with without_tf32(torch.device("cpu")):
        on_cpu = settings()
    with without_tf32(torch.device("cuda")):
        on_gpu = settings()
    found["tf32"].append([before, on_cpu, on_gpu, settings()])
"""
only_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told")


@pytest.fixture(scope="module")
def measured():
    """These settings cannot be undone, so they are measured in another process."""
    script = f"{PROCESS_SETTINGS}{TF32}print(json.dumps(found))"
    return json.loads(subprocess.check_output([sys.executable, "-c", script]))


def test_members_loads_without_ray(measured):
    assert {"members", "orchestrator", "ray"}.intersection(measured["modules"]) == {"members"}


def test_tf32_is_off_in_the_block_and_returns_however_the_caller_set_it(measured):
    for before, on_cpu, on_gpu, after in measured["tf32"]:
        assert before == on_cpu == after
        assert on_gpu[:3] == ["ieee"] * 3
        assert "mixed" in before or on_gpu[4:] == ["highest", False]


@only_glibc
def test_freed_memory_is_used_again_without_page_faults(measured):
    assert 10 * measured["kept"] < measured["plain"]


def test_a_dedicated_process_flushes_numbers_near_zero_on_all_its_threads(measured):
    assert measured["nonzero"] == [0, 10**6]


@only_glibc
def test_holes_between_cached_features_take_no_memory(measured):
    assert measured["released"] > 14
