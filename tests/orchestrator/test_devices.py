"""Choosing a device. The GPUs here are made up, and fail with PyTorch's own messages."""

from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from members.errors import InputError
from orchestrator import devices, export
from tests.orchestrator.cases import CPU, TINY, contents, run_here

NO_DRIVER = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU"
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nSearch for"


@pytest.fixture
def gpu(monkeypatch):
    """Two GPUs, whose kernels raise `gpu.error` if there is one."""
    state, ones = SimpleNamespace(error=None, capability=(7, 0), built=True), torch.ones

    def kernel(*size, device=None, **options):
        on_gpu = str(device).startswith("cuda")
        if on_gpu and state.error:
            raise RuntimeError(state.error)
        return ones(*size, device=None if on_gpu else device, **options)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch, "ones", kernel)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: state.built)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: state.capability)
    return state


def test_a_gpu_that_works_is_used_unless_cpus_are_asked_for(gpu, capsys):
    chosen = [str(devices.choose_device(gpus)) for gpus in (0, None, 0.5)]
    assert chosen == ["cpu", "cuda:1", "cuda:1"]
    assert devices.device_named(torch.device("cuda", 0)) == torch.device("cuda", 0)
    assert capsys.readouterr().err == ""
    with pytest.raises(InputError, match="there is no cuda:2, since PyTorch sees 2 GPU"):
        devices.device_named("cuda:2")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"built": False}, "is built without CUDA"),
        ({"error": NO_DRIVER}, "no NVIDIA driver is found"),
        ({"error": OLD_DRIVER}, "driver is too old .*/cu126"),
        ({"error": NO_KERNEL}, r"Tesla V100, of compute capability 7\.0; .*/cu126"),
        ({"error": NO_KERNEL, "capability": (13, 0)}, "for a newer CUDA"),
        ({"error": "No CUDA GPUs are available"}, "PyTorch sees no GPU"),
        ({"error": "CUDA error: uncorrectable ECC error\nMore"}, "ECC error$"),
    ],
)
def test_an_unusable_gpu_stops_a_request_for_it_and_is_otherwise_a_warning(gpu, fault, cause):
    vars(gpu).update(fault)
    with pytest.raises(InputError, match=f"^resources.gpus_per_member: .*{cause}") as caught:
        devices.choose_device(1)
    notes = []
    assert (
        devices.choose_device(None, notes.append) == devices.choose_device(0, notes.append) == CPU
    )
    problem = str(caught.value).partition("cannot be used: ")[2]
    assert notes == [f"Using CPUs, since the GPU cannot be used: {problem}"]


def test_a_gpu_that_the_user_hid_is_not_mentioned(gpu, monkeypatch, capsys):
    gpu.error = "No CUDA GPUs are available"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (devices.choose_device(None), capsys.readouterr().err) == (CPU, "")
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES is ''"):
        devices.choose_device(1)


def test_a_run_stops_before_it_trains(gpu, tmp_path):
    gpu.error = NO_KERNEL
    with pytest.raises(InputError, match="no kernels for the Tesla V100"):
        run_here(TINY.override({"resources.gpus_per_member": 0.5}), tmp_path)
    assert list(contents(tmp_path, "*.safetensors")) == ["rows.safetensors"]


def test_export_and_predict_take_a_device(gpu, command, reference, tmp_path):
    gpu.error = NO_DRIVER
    model = export(reference, tmp_path / "model", device=CPU)
    Image.new("L", (8, 8)).save(tmp_path / "0.png")
    predict = "predict", model, "0.png", "--out", "out.csv"
    for words in (("export", reference, "--out", "other"), predict):
        for name, cause in (("cuda", "no NVIDIA driver"), ("gpu", "must be cpu, cuda")):
            status, _, said = command(*words, "--device", name)
            assert (status, said.count("\n")) == (2, 1)
            assert said.startswith("error: --device: ")
            assert cause in said
    assert "Ray assigns the GPUs" in command(*predict, "--device", "cuda:1", "--workers", 2)[2]
    assert command(*predict, "--device", "cpu")[::2] == (0, "")
    status, _, said = command(*predict)
    assert (status, said.startswith("Using CPUs")) == (0, True)
