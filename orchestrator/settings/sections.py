"""Every setting, with its limits and its default. None is filled in once the data is known."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from members.images import Augment
from members.moments import Centre
from members.networks import check_name
from members.optimizers import Optimizer
from members.shifts import SHIFTS
from orchestrator.methods import METHODS
from orchestrator.settings.checking import Section, distinct, one_of
from orchestrator.usercode import split_reference

Count = Annotated[int, Field(ge=1)]
Rows = Annotated[int, Field(ge=2)]
Rank = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Shifts = Annotated[list[Annotated[str, one_of(SHIFTS)]], distinct]
Severities = Annotated[list[Annotated[int, Field(ge=1, le=5)]], Field(min_length=1), distinct]


class Data(Section):
    source: Annotated[str, Field(min_length=1)] = "digits"
    """digits, mnist, fashion_mnist, cifar10, cifar100, svhn, stl10, or a folder by class."""
    root: str | None = None
    """A folder that holds a known data set's files. Absent: download them to the user's cache."""
    train_examples: Rows | None = None
    """Train on a stratified subset of this size. Absent: all."""
    test_examples: Count | None = None
    """Test on a stratified subset of this size. Absent: all."""
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of training rows held out, where the data has no validation split."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of rows held out, where the data has no test split."""
    image_size: Rows | None = None
    """Resize and crop to this square. Absent: a known set's own size; for a folder, at most 64."""
    augment: Augment | None = None
    """none, crop or crop_flip. Absent: none for digits, crop for mnist and svhn, else crop_flip."""


def _network(name: str) -> str:
    if split_reference(name):
        return name
    if ".py" in name:
        raise ValueError(f"your own network is named as file.py:function; got '{name}'")
    return check_name(name)


class Model(Section):
    name: Annotated[str, AfterValidator(_network)] = "preresnet8"
    """preresnet8, 20, 56, 110 or 164, cnn, mlp, torchvision:NAME, or file.py:function."""
    small_stem: bool | None = None
    """Start a torchvision ResNet with a 3×3 convolution and no pooling. Absent: up to 64 pixels."""


class Train(Section):
    epochs: Count = 20
    """Epochs before the fork."""
    optimizer: Optimizer = "sgd"
    """sgd, adam or adamw."""
    lr: Positive | None = None
    """The rate for the first half. Absent: 0.1 for sgd, else 0.001."""
    final_lr: Positive | None = None
    """The rate at the fork, from which the deep ensemble's tail falls to 0. Absent: half of lr."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum, or Adam's first beta."""
    weight_decay: NonNegative = 3e-4
    """Applied to every weight, in all phases."""
    batch_size: Rows | None = None
    """Absent: 32 below 2,000 training rows, 64 below 20,000, else 128."""
    clip_norm: Positive | None = None
    """Clip the gradient to this norm. Absent: no clipping."""
    autocast: bool = True
    """Train in bfloat16 on GPUs that have it. Weights and moments stay in float32."""
    checkpoint_seconds: NonNegative = 30.0
    """The most training time that an interruption can lose, for each member."""


class Swag(Section):
    epochs: Count = 10
    """Epochs after the fork, in the constant-rate tail and in the annealed one alike."""
    optimizer: Optimizer | None = None
    """For the constant-rate tail. Absent: train.optimizer."""
    lr: Positive | None = None
    """The constant rate. Absent: train.final_lr, or half the usual rate of another optimizer."""
    snapshot_every: Count | None = None
    """Batches between snapshots. Absent: one snapshot an epoch."""
    rank: Rank = 20
    """K, the number of snapshots in the low-rank term. 0 is diagonal SWAG."""
    branchout: str | None = None
    """Sample from this layer on; `multiswag layers` lists them. Absent: the whole network."""
    scale: NonNegative | None = None
    """Multiplies the covariance. Absent: 0.5, or 1 at rank 0."""
    centre: Centre = "final"
    """Take deviations from the final mean, or from the running mean at each snapshot."""


class Ensemble(Section):
    members: Count = 4
    """Networks trained independently."""
    min_members: Count | None = None
    """Go on without members that diverge or keep failing, while this many remain. Absent: all."""
    methods: Annotated[list[Annotated[str, one_of(METHODS)]], Field(min_length=1), distinct] = [
        "deep_ensemble",
        "multiswa",
        "multiswag",
    ]
    """The methods to compare."""


class Evaluate(Section):
    samples: Count = 20
    """Draws a member."""
    bn_examples: Rows | Literal["all"] = 2048
    """Training rows on which batch norm is refreshed for each draw, or "all"."""
    shifts: Shifts = ["gaussian_blur"]
    """Any of gaussian_blur and gaussian_noise. Clean data is always scored."""
    severities: Severities = [1, 3, 5]
    """From 1 to 5."""
    batch_size: Count = 128
    """Test rows in a forward pass."""


class Resources(Section):
    workers: Count | None = None
    """The most members, or evaluators, at work at once. Absent: all that fit."""
    cpus_per_member: Annotated[float, Field(ge=0.01)] = 1.0
    """Also the number of PyTorch threads. Fractions below 1 are allowed."""
    gpus_per_member: Annotated[float, Field(ge=0, le=1)] | None = None
    """Absent: 1 where there are GPUs. A fraction shares a GPU; 0 trains on CPUs."""
    workers_per_member: Count = 1
    """Train each member data-parallel on this many workers, each with the CPUs and GPU above."""
    wait_minutes: NonNegative | None = None
    """How long to wait for nodes that fit. Absent: 10 if the cluster autoscales or loses them."""
