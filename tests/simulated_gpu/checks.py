"""The GPU path on a simulated device, against the CPU. Run this file alone: `pytest FILE`."""

import gc
import pickle
import re
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

from members import SWAG, Mixture, Predictor, ambient
from members.data.batches import Vectors
from members.data.datasets import Items
from members.data.images import Images
from members.data.shards import Shards, blocks_of
from members.data.shifts import IMAGE_SHIFTS
from members.data.streamed import Streamed
from members.errors import InputError
from members.inference.draws import SampledModel, average_draws
from members.likelihoods import Categorical, Gaussian
from members.networks import Network
from members.networks.huggingface.download import model_files
from members.networks.huggingface.network import HuggingFaceNetwork
from members.nn.batchnorm import batch_norms, refreshing
from members.nn.models import tensors_in, to_device
from members.nn.precision import in_float32
from members.nn.transfer import send
from members.posteriors import posterior
from members.training import trainer
from members.training.sgmcmc import Langevin
from members.training.stacking import Stack
from members.training.trainer import Recipe, Trainer
from orchestrator import devices, export, pipeline
from orchestrator.actor.stack_size import MeasureStack, stack_limit
from orchestrator.actor.worker import Worker
from orchestrator.deploy import exporting, predicting
from orchestrator.report import page
from tests.members.cases import HeadFirst, batches, wander
from tests.members.training import test_recording
from tests.members.training.test_stacking import check_side_by_side_members_take_their_own_steps
from tests.orchestrator.actor.test_models_on_gpu import KINDS, check_as_on_the_cpu
from tests.orchestrator.cases import EVERY_METHOD, TINY, birds, on_table, run_here
from tests.orchestrator.conftest import command, no_ray  # noqa: F401
from tests.orchestrator.coordinator.test_gpu import check_dropout_with_the_same_masks
from tests.orchestrator.deploy.test_later_on_gpu import SOURCES, check_later_steps
from tests.orchestrator.evaluator.test_summaries import summarise_everything
from tests.orchestrator.hub_models import write_text_model
from tests.simulated_gpu import device as simulated
from tests.simulated_gpu.device import CPU, DEVICE, counts, memory, waits

ON_GPU = {"resources.gpus_per_member": 1}
FLOAT32 = {"train.autocast": False}


@pytest.fixture(autouse=True)
def _gpu(monkeypatch):
    simulated.stand_in_for_cuda(monkeypatch)
    for module in (devices, exporting):
        monkeypatch.setattr(
            module, "device_named", lambda name, *_: CPU if name == "cpu" else DEVICE
        )
    kinds = ("cpu", DEVICE.type)
    monkeypatch.setattr(
        ambient, "autocast_devices", lambda: list(filter(torch.is_autocast_enabled, kinds))
    )
    monkeypatch.setattr(page, "figures_of", lambda *_: ())
    counts.clear()


def leave_free(monkeypatch, size):
    gc.collect()
    monkeypatch.setattr(memory, "total", memory.used + size)


def scores(results):
    return results.query("metric == 'nll'").set_index(["method", "shift", "members"])["value"]


def test_the_device_refuses_what_a_gpu_does_and_notes_each_wait():
    here, there = torch.ones(2), torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="two devices"):
        here + there
    with pytest.raises(RuntimeError, match="CPU generator"):
        torch.randn(2, generator=torch.Generator(), device=DEVICE)
    with pytest.raises(TypeError, match="to numpy"):
        there.numpy()
    for work in (there.cpu, there[0].item, lambda: here.to(DEVICE), lambda: there[there > 0]):
        waits.clear()
        work()
        assert waits


def test_summaries_score_as_on_the_cpu(tmp_path, monkeypatch):
    summarise_everything(monkeypatch)
    experiment = TINY.override(
        FLOAT32
        | {"data.train_examples": 40, "train.epochs": 1, "swag.epochs": 2, "train.lr": 0.02}
        | {"evaluate.samples": 2, "evaluate.shifts": [], "evaluate.coverage": 0.5}
        | {"ensemble.methods": ["multiswag_temp"]}
    )
    expected = run_here(experiment, tmp_path / "cpu")
    counts.clear()
    found = run_here(experiment.override(ON_GPU), tmp_path / "gpu")
    assert counts["exp2"]
    pd.testing.assert_frame_equal(found, expected, rtol=1e-2, atol=1e-3)


def test_every_method_scores_exports_and_predicts_as_on_the_cpu(tmp_path):
    experiment = EVERY_METHOD.override(
        FLOAT32
        | {"data.train_examples": 40, "train.batch_size": 18, "train.epochs": 1, "swag.epochs": 2}
        | {"ensemble.members": 1, "evaluate.samples": 2, "evaluate.batch_size": 16}
        | {"evaluate.shifts": [], "cyclic.cycles": 2, "train.lr": 0.02}
        | {"sampler": {"cycles": 2, "samples_per_cycle": 1, "cycle_weights": True}}
    )
    expected = scores(run_here(experiment, tmp_path / "cpu"))
    assert not counts
    found = scores(run_here(experiment.override(ON_GPU), tmp_path / "gpu"))
    assert counts["convolution_backward"]
    pd.testing.assert_series_equal(found, expected, rtol=1e-3)

    pixels, predictions = np.random.default_rng(0).random((3, 8, 8, 1)), []
    for name, device in (("cpu", CPU), ("gpu", DEVICE)):
        counts.clear()
        model = export(tmp_path / name, tmp_path / f"{name}-model")
        assert bool(counts["sqrt"]) == (name == "gpu") and not counts["normal_"]
        predictor = Predictor.load(model, device=device)
        predictions.append(predictor.predict(pixels).mean)
    assert_close(*predictions, atol=1e-4, rtol=0)
    counts.clear()
    predictor.predict(pixels)
    assert counts["uploaded"] < 1000  # The pixels, and none of the draws.
    # cuDNN's batch norm would refuse anything else under `vmap`.
    draws, given = predictor._stacked()._draws, []
    vmapped, draws._vmapped = draws._vmapped, lambda *parts: given.extend(parts) or vmapped(*parts)
    predictor.predict(pixels[:2])
    assert given and all(tensor.is_contiguous() for part in given for tensor in part)
    predictor._quick = [None]  # As for a large network.
    assert_close(predictor.predict(pixels).mean, predictions[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_table_trains_as_a_stack_and_comes_near_the_cpu(tmp_path, monkeypatch, is_large):
    if is_large:  # Only then does it train in bfloat16.
        monkeypatch.setattr("orchestrator.planning.building.REPLAYED_WORK", 0)
    experiment = on_table(tmp_path, target="grams").override(
        {"train.epochs": 2, "swag.epochs": 2, "train.checkpoint_seconds": 0}
    )
    found = {}
    for name, gpus in (("cpu", 0), ("cuda", 1)):
        run_here(experiment.override({"resources.gpus_per_member": gpus}), tmp_path / name)
        assert bool(counts["graph"]) == bool(counts["bmm"]) == bool(gpus)
        assert bool(counts["autocast"]) == bool(gpus and is_large)
        assert ("as a stack" in (tmp_path / name / "run.log").read_text()) == bool(gpus)
        model = export(tmp_path / name, tmp_path / f"{name}-model", device=name)
        counts.clear()
        predicting.predict(model, tmp_path / "birds.csv", tmp_path / "out.csv", device=name)
        assert bool(counts) == bool(gpus)
        found[name] = pd.read_csv(tmp_path / "out.csv")[["mean", "std"]]
    pd.testing.assert_frame_equal(*found.values(), rtol=0.01)


@pytest.mark.parametrize("names", [["wing", "grams"], ["laid", "north"]])
def test_several_weighted_targets_score_as_on_the_cpu(tmp_path, names):
    table = birds()
    table = table.assign(laid=table["eggs"] > 2, north=table["coast"] == "north")
    experiment = on_table(tmp_path, table, target=names, weight="eggs").override(
        FLOAT32
        | {"train.epochs": 1, "train.lr": 0.001, "swag.epochs": 2}
        | ({"model.components": 2} if "wing" in names else {})
        | {"ensemble": {"members": 1, "methods": ["multiswa", "laplace"]}}
    )
    expected = scores(run_here(experiment, tmp_path / "cpu"))
    found = scores(run_here(experiment.override(ON_GPU), tmp_path / "gpu"))
    assert counts
    pd.testing.assert_series_equal(found, expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_other_models_train_export_and_predict_as_on_the_cpu(kind, tmp_path):
    check_as_on_the_cpu(kind, tmp_path, DEVICE)
    assert counts


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOURCES)
def test_each_later_step_gives_what_it_does_on_the_cpu(kind, command, tmp_path):  # noqa: F811
    check_later_steps(kind, command, tmp_path, DEVICE)
    assert counts


def test_the_rows_of_many_batches_are_masked_with_one_wait():
    outputs, keep = torch.randn(40, 3), torch.arange(40) % 3 > 0
    batches = zip(outputs.to(DEVICE).split(4), keep.to(DEVICE).split(4), strict=True)
    waits.clear()
    found = Categorical("abc").predict_labelled(batches)
    assert sum("mask" in wait for wait in waits) == 1
    assert_close(found.mean.float(), outputs[keep].softmax(dim=1))


def test_dropout_training_is_the_cpus_given_the_same_masks(tmp_path, monkeypatch):
    check_dropout_with_the_same_masks(tmp_path, monkeypatch)


class Noisy:
    def __getitem__(self, row):
        return torch.randn(1, 1, 8).expand(1, 8, 8), row % 2


def sources(device):
    """Twelve labelled inputs of 1×8×8, in each way that they can be held."""
    pixels = torch.arange(12 * 64).view(12, 8, 8, 1).byte()
    labels, moments = (torch.arange(12) % 2).to(device), torch.full((2, 1), 99.0).to(device)
    records = np.empty(12, [("inputs", "u1", (8, 8, 1)), ("targets", "<i8")])
    records["inputs"], records["targets"] = pixels, np.arange(12) % 2
    shards = Shards(
        records.dtype, ["a"], blocks_of(records), Mock(read=lambda *_: records.tobytes())
    )

    def in_memory(inputs, targets, _):
        return replace(images, pixels=send(inputs, device), labels=send(targets, device))

    images = Images(pixels.to(device), labels, *moments, 4, "crop_flip")
    floats = pixels.view(12, 1, 8, 8) / 255
    return {
        "images": images,
        "images on the host": replace(images, pixels=pixels),
        "shards": Streamed(shards, 4, in_memory),
        "vectors": Vectors(floats.to(device), labels, 4),
        "vectors on the host": Vectors(floats, labels, 4),
        "items": Items(Noisy(), torch.arange(12), default_collate, 4, device=device),
    }


def test_batches_are_the_cpus_and_arrive_without_a_wait():
    def read(rows):
        return [*rows, *rows.epoch(3, 1), *rows.epochs([3, 4])]

    expected = sources(CPU)
    for name, rows in sources(DEVICE).items():
        waits.clear()
        found = read(rows)
        assert waits == [], name
        assert {part.device for batch in found for part in batch} == {DEVICE}, name
        assert_close(to_device(found, CPU), read(expected[name]), rtol=0, atol=0)


@pytest.mark.parametrize("shift", IMAGE_SHIFTS)
def test_shifted_images_are_the_cpus(shift):
    found, expected = (
        sources(device)["images"].shifted_inputs(slice(3), shift, 5, 0) for device in (DEVICE, CPU)
    )
    assert found.device == DEVICE
    assert_close(found.cpu(), expected)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    ("rule", "likelihood"),
    [
        ({}, Categorical("ab")),
        ({"optimizer": "adamw", "clip_norm": 1.0}, Gaussian()),
        ({"langevin": Langevin(0.5, 0.01)}, Categorical("ab")),
    ],
    ids=["sgd", "adamw", "sghmc"],
)
def test_only_an_epochs_last_step_waits(tmp_path, stacked, rule, likelihood):
    rows = sources(DEVICE)["images"]
    recipe = Recipe(2, lambda _: 0.01, snapshot_every=2, slack=None, **rule)
    networks = [Network("cnn", (1, 8, 8), 2).build(0, at, DEVICE) for at in range(1 + stacked)]
    trainers = [
        Trainer(one, rows, recipe, 0, swag=SWAG(one, 2), loss=likelihood.loss, autocast=True)
        for one in networks
    ]
    steps, waited = (Stack(trainers) if stacked else trainers[0]).steps(), []
    for _ in range(6):
        waits.clear()
        next(steps)
        waited.append(bool(waits))
    assert waited == [False, False, True] * 2


@pytest.mark.parametrize("name", test_recording.LIKELIHOODS)
def test_a_stack_replays_a_graph(name):
    test_recording.check_a_stack_replays(name, DEVICE)
    assert counts["graph"] == 7


def test_a_gpu_without_room_takes_plain_steps(monkeypatch):
    test_recording.check_a_gpu_without_room_takes_plain_steps(DEVICE, monkeypatch)


def test_side_by_side_members_take_their_own_steps():
    check_side_by_side_members_take_their_own_steps(DEVICE, 2, {})


def test_a_split_is_uploaded_once_if_it_fits_and_is_never_pickled(monkeypatch):
    data = pipeline.prepare(TINY)[1]
    size = len(pickle.dumps(data))
    first, second = (data.batches("train", rows, DEVICE).pixels for rows in (4, 8))
    assert (first.device, first is second) == (DEVICE, True)
    assert len(pickle.dumps(data)) == size
    leave_free(monkeypatch, 3 * first.nbytes)
    rows = replace(data).batches("train", 4, DEVICE)
    assert (rows.pixels.device, next(rows.epoch(0))[0].device) == (CPU, DEVICE)


@pytest.mark.parametrize("room", [True, False])
def test_the_noise_is_the_hosts_wherever_the_deviations_lie(monkeypatch, room):
    model, data = HeadFirst(), batches((4,), [8, 8])
    mixture = Mixture([wander(model, 7, rank=3)])
    expected = mixture.predict(model, data[0][0], 3, data)
    monkeypatch.setattr(posterior, "has_room", lambda *_: room)
    assert_close(mixture.predict(model.to(DEVICE), data[0][0], 3, data).mean, expected.mean)
    assert counts["sqrt"] and not counts["normal_"]


def test_predictions_are_made_without_tf32_and_the_callers_setting_returns():
    model, seen = nn.Linear(4, 2), []
    mixture = Mixture([wander(model, 3, rank=2)])
    model.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
    mixture.predict(model.to(DEVICE), torch.ones(2, 4), 2)
    assert (seen[:2], torch.backends.cudnn.allow_tf32) == ([False, False], True)


MANY = TINY.override(ON_GPU | {"ensemble.members": 50, "swag.rank": 2})


def test_small_members_are_stacked_as_far_as_memory_allows(monkeypatch):
    plan, data = pipeline.prepare(MANY)
    assert MeasureStack(plan).run(Worker(data, None, CPU), None) == (1, "")
    assert stack_limit(plan, data, DEVICE)[0] == 50
    leave_free(monkeypatch, 30_000_000)
    limit, note = stack_limit(plan, data, DEVICE)
    assert 2 <= limit < 50, note
    assert note.startswith(f"Up to {limit} members")
    shared = replace(plan, experiment=plan.experiment.override({"resources.gpus_per_member": 0.5}))
    assert stack_limit(shared, data, DEVICE)[0] == limit // 2
    given = pipeline.prepare(MANY.override({"resources.members_per_worker": 40}))
    assert stack_limit(*given, DEVICE) == (40, "")
    leave_free(monkeypatch, 400_000)
    limit, note = stack_limit(plan, data, DEVICE)
    assert (limit, "out of memory" in note) == (1, True)


def test_a_stack_that_fails_only_in_bfloat16_is_found_before_training(monkeypatch):
    monkeypatch.setattr(Stack, "NOT_AUTOCAST", ())
    (plan, data), (exact, _) = map(pipeline.prepare, (MANY, MANY.override(FLOAT32)))
    assert stack_limit(replace(exact, fixed_steps=False), data, DEVICE)[0] == 50
    limit, note = stack_limit(replace(plan, fixed_steps=False), data, DEVICE)
    assert (limit, "cannot be stacked" in note) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_padded_batch_of_text_causes_no_wait(kind, tmp_path):
    name = write_text_model(tmp_path, kind)
    network = HuggingFaceNetwork(name, None, 2, config=model_files(name, True, False).config)
    ids, mask = torch.randint(4, 20, (2, 5)), torch.tensor([[1] * 5, [1, 1, 0, 0, 0]])
    model, inputs = network.build(device=DEVICE).eval(), to_device((ids, mask), DEVICE)
    waits.clear()
    found = model(*inputs)
    assert not waits
    assert_close(found.cpu(), network.build().eval()(ids, mask))


def test_a_recurrent_layer_with_dropout_has_its_gpu_seeded_once(monkeypatch):
    model, seeded = nn.Linear(3, 2), []
    model.unused = nn.GRU(1, 1, 2, dropout=0.5).requires_grad_(False)
    monkeypatch.setattr(
        trainer, "global_seed", lambda *_, device, **__: nullcontext(seeded.append(device))
    )
    rows = Vectors(torch.randn(6, 3).to(DEVICE), torch.zeros(6).long().to(DEVICE), 2)
    assert len(list(Trainer(model.to(DEVICE), rows, Recipe(1, lambda _: 0.01), 0).steps())) == 3
    assert seeded == [DEVICE, None, None, None]


class Operations(TorchDispatchMode):
    """Counts what computes on the device. One on a list of tensors counts once."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_free = op.is_view or re.search("empty|view|set_", op.name())
        self.count += not is_free and any(not one.is_cpu for one in tensors_in((args, result)))
        return result


def test_a_snapshot_and_a_draw_take_few_operations_and_only_a_draws_outputs_wait():
    model = Network("preresnet20", (3, 8, 8), 2).build(device=DEVICE).eval()
    (swag := SWAG(model, 2)).collect()
    waits.clear()
    with Operations() as snapshot:
        swag.collect()
    assert 0 < snapshot.count <= 40 and not waits
    with torch.profiler.profile() as profile:  # The device sees each tensor of an operation alone.
        swag.collect()
    called = [one.name for one in profile.events() if not one.cpu_parent]
    assert 0 < sum(bool(re.search("add|sub|mul|div", name)) for name in called) <= 12

    found, images, waited = swag.posterior(), torch.ones(2, 3, 8, 8, device=DEVICE), []
    sampled = SampledModel(model, found, found.sampled, None, [(images, None)], images)
    statistics = sampled.refresh([0], 0)
    with Operations() as draw:
        sampled.load_draw([0], statistics, 0)
    assert 0 < draw.count <= 2 * len(found.sampled) + 10
    for draws in (2, 3):
        waits.clear()
        average_draws(model, found, [images] * 2, range(draws), bn_data=[(images, None)])
        waited.append(len(waits))
    assert waited[1] - waited[0] == 1


def test_a_refresh_takes_few_kernels():
    model = Network("preresnet20", (3, 8, 8), 2).build(device=DEVICE)
    norms, kernels = [norm for _, norm, _ in batch_norms(model)], []
    for block in (refreshing(norms), nullcontext()):
        with block, torch.no_grad():
            for _ in range(2):
                counts.clear()
                model(torch.ones(2, 3, 8, 8, device=DEVICE))
            kernels.append(counts.total())
    assert kernels[0] - kernels[1] <= 2 * len(norms)


def test_a_16_bit_model_without_room_for_float32_is_refused(monkeypatch):
    model = nn.Linear(256, 256).bfloat16().to(DEVICE)
    leave_free(monkeypatch, 100_000)
    with pytest.raises(InputError, match="no room for the model in float32"), in_float32(model):
        pass
    assert model.weight.dtype == torch.bfloat16
