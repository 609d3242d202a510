"""Every setting and its default. A default of None is resolved once the data is known."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from members.data.images import Augment
from members.data.preprocessing.dates import DateOrder
from members.data.shifts import IMAGE_SHIFTS, SHIFTS
from members.likelihoods import TaskKind
from members.networks import check_name
from members.posteriors.moments import Centre
from members.training.optimizers import OptimizerName
from orchestrator.settings.checking import (
    Section,
    distinct,
    function_name,
    label_selector,
    one_of,
    or_all,
    storable,
    without_secrets,
)
from orchestrator.settings.limits import LARGEST_INTEGER, LARGEST_RATE, MOST_MEMBERS
from orchestrator.settings.method_names import METHOD_NAMES
from orchestrator.stages import Changes, Stage

MOST_EPOCHS = MOST_FOLDS = 10_000_000
LARGEST_IMAGE = 8192

Count = Annotated[int, Field(ge=1, le=LARGEST_INTEGER)]
TwoOrMore = Annotated[int, Field(ge=2, le=LARGEST_INTEGER)]
Rank = Annotated[int, Field(ge=0, le=LARGEST_INTEGER)]
MemberCount = Annotated[int, Field(ge=1, le=MOST_MEMBERS)]
Rate = Annotated[float, Field(gt=0, le=LARGEST_RATE)]
RateOrZero = Annotated[float, Field(ge=0, le=LARGEST_RATE)]
# These two have no limit, since a huge threshold is a way to say "never".
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
# An empty string unsets it, since TOML has no null.
OtherSource = Annotated[str | None, AfterValidator(lambda address: address or None)]
# `--set data.sheet=2024` arrives as a number.
Name = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
Names = Annotated[list[Name], distinct]
# A list of one is that name alone, and an empty one is no name.
Targets = Annotated[
    Name | Names | None,
    AfterValidator(lambda v: v if not isinstance(v, list) or v[1:] else next(iter(v), None)),
]
Shifts = Annotated[list[Annotated[str, one_of(SHIFTS)]], distinct, or_all(IMAGE_SHIFTS)]
Methods = Annotated[
    list[Annotated[str, one_of(METHOD_NAMES)]], Field(min_length=1), distinct, or_all(METHOD_NAMES)
]
TextColumns = Annotated[
    Names, Field(max_length=2), BeforeValidator(lambda v: v if isinstance(v, list) else [v])
]
Means = Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=1)]
Deviations = Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=1)]
Params = Annotated[dict[str, Any], AfterValidator(storable)]
Severities = Annotated[list[Annotated[int, Field(ge=1, le=5)]], Field(min_length=1), distinct]


class Data(Section):
    STAGE = Stage.SPLITS

    source: Annotated[str, Field(min_length=1), Changes(Stage.INPUTS)] = "digits"
    """A table, a folder of images by class, file.py:function, or a known set such as cifar10."""
    params: Annotated[Params, Changes(Stage.PRETRAINING)] = {}
    """Arguments for your function, such as {fold = 2}."""
    target: Targets = None
    """A table's column to predict, or a list of quantities or of labels. Absent: the last."""
    text: TextColumns = []
    """For an hf: model, a table's column of text, or a list of two. Absent: its only input."""
    max_tokens: Annotated[
        Annotated[int, Field(ge=8, le=10**6)] | None, Changes(Stage.PRETRAINING)
    ] = None
    """Truncate each text to this many tokens. Absent: the model's limit, up to 512."""
    task: Annotated[TaskKind | None, Changes(Stage.PRETRAINING)] = None
    """classification, regression or multilabel. Absent: by the target; few integers are classes."""
    group: Name | None = None
    """A table's column, such as a patient's, whose rows belong together: in one split."""
    time: Name | None = None
    """A table's column of dates or numbers. The latest rows validate and test."""
    weight: Name | None = None
    """A table's column of weights, for the rows in training and in scores."""
    ignore: Names = []
    """A table's columns to leave out. Identifiers are left out anyway."""
    categorical: Annotated[Names, Changes(Stage.INPUTS)] = []
    """A table's columns whose numbers are codes, not quantities."""
    features: Annotated[Literal["basic", "full"] | None, Changes(Stage.INPUTS)] = None
    """full reads dates, and encodes many categories by the target. Absent: full for tabular."""
    date_order: Annotated[DateOrder | None, Changes(Stage.INPUTS)] = None
    """dmy, mdy or ymd, for dates such as 03/04/21. Absent: as the table's other dates show."""
    decimal: Annotated[Literal[".", ","] | None, Changes(Stage.NONE)] = None
    """A table's decimal mark, for numbers such as 1,234. Absent: as its other numbers show."""
    encoding: Annotated[Name | None, Changes(Stage.NONE)] = None
    """The encoding of a text table, or of a zip's names, such as cp1252. Absent: UTF-8."""
    sheet: Annotated[Name | None, Changes(Stage.INPUTS)] = None
    """The name of the sheet to read in an xlsx file. Absent: the one that holds the table."""
    missing: Annotated[list[float | str] | None, Changes(Stage.INPUTS)] = None
    """Codes that mean an empty cell, such as [-999]. Absent: ask if the target may have one."""
    keep_outliers: Annotated[bool | None, Changes(Stage.INPUTS)] = None
    """Keep an input with extreme values on a linear scale. Absent: give it a logarithmic one."""
    ignore_index: Annotated[int, Field(ge=-(2**63), le=LARGEST_INTEGER)] | None = None
    """Your own datasets: a label to leave out of the loss and all scores, beside -100."""
    root: Annotated[str | None, Changes(Stage.NONE)] = None
    """A folder with a known set's files, or for your function. Absent: download to the cache."""
    train_examples: TwoOrMore | None = None
    """Train on a stratified subset of this size. Absent: all."""
    test_examples: Annotated[Count | None, Changes(Stage.TEST_SPLIT)] = None
    """Test on a stratified subset of this size. Absent: all."""
    label_noise: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of training and validation labels that are redrawn at random."""
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of training rows held out, unless given. Streamed: at most 50,000 rows if unset."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of rows held out, unless given. Streamed: at most 50,000 rows if unset."""
    test_source: Annotated[str | None, Changes(Stage.INPUTS)] = None
    """A second table, to test on."""
    split_column: Name | None = None
    """A table's column that says train, validation or test in each row."""
    test_rows: Annotated[str | None, Changes(Stage.INPUTS)] = None
    """A JSON file with a table's test rows, counted from 0: a list, or a list for each fold."""
    folds: Annotated[int, Field(ge=2, le=MOST_FOLDS)] | None = None
    """Cut the data into this many folds, and test on one of them."""
    fold: Annotated[int, Field(ge=0, le=MOST_FOLDS)] | None = None
    """The fold to test on, counted from 0. Absent: 0."""
    image_size: Annotated[int, Field(ge=2, le=LARGEST_IMAGE)] | None = None
    """Resize and crop to this square. Absent: a pretrained network's, a known set's, or to 64."""
    augment: Annotated[Augment | None, Changes(Stage.PRETRAINING)] = None
    """none, crop or crop_flip. Absent: none for digits, crop for mnist and svhn, else crop_flip."""
    mean: Annotated[Means | None, Changes(Stage.PRETRAINING)] = None
    """The mean of each channel, 0 to 1. Absent: a pretrained network's, or the training images'."""
    std: Annotated[Deviations | None, Changes(Stage.PRETRAINING)] = None
    """The same for the standard deviation."""
    stream: Annotated[bool | None, Changes(Stage.NONE)] = None
    """Prepare a table or images once, as shards that members read. Absent: if they are large."""
    cache: Annotated[str | None, Changes(Stage.NONE)] = None
    """The folder or URI that keeps those shards. Absent: .multiswag-data, beside --out."""

    @property
    def targets(self) -> list[str]:
        if isinstance(self.target, list):
            return self.target
        return [self.target] if self.target else []

    @property
    def roles(self) -> dict[str, str]:
        """The columns that say how a table's rows are split and counted, by their setting."""
        keys = ("group", "time", "weight", "split_column")
        return {key: name for key in keys if (name := getattr(self, key))}


class Model(Section):
    STAGE = Stage.PRETRAINING

    name: Annotated[str, AfterValidator(check_name)] = "preresnet8"
    """Built in, torchvision:NAME, timm:NAME, hf:NAME, or your file.py:function. Tables: tabular."""
    params: Annotated[Params, AfterValidator(without_secrets)] = {}
    """Arguments for your function, or a built-in network's own, such as {width = 64}."""
    pretrained: bool | None = None
    """Start from published weights, with a fresh head. Absent: for hf, timm, or a tag."""
    lora: Annotated[int, Field(ge=0, le=8192)] | None = None
    """Freeze an hf: model and add adapters of this rank; 0 trains only the head. Absent: all."""
    components: Annotated[int, Field(ge=1, le=100)] | None = None
    """Regression: predict a mixture of this many Gaussians. Absent: 5 for tabular, else one."""
    checkpoints: Annotated[Names, Changes(Stage.INPUTS)] = []
    """Files of trained weights, or patterns such as "*.pt". Each starts one member."""
    posteriors: Annotated[Names, Changes(Stage.INPUTS)] = []
    """Files of posteriors that were trained elsewhere, or patterns. Nothing is trained."""
    start_from: Annotated[str | None, Changes(Stage.INPUTS)] = None
    """A finished run, whose members go on training on this data. Its settings are the defaults."""
    hold_out_new: bool = True
    """With start_from: new rows validate and test too. Set false if they were handpicked."""
    checkpoint_prefix: str | None = None
    """Which weights to take from a checkpoint that holds several sets, such as "ema"."""
    small_stem: bool | None = None
    """Let a torchvision ResNet start at full resolution. Absent: from scratch, up to 64 pixels."""

    @property
    def starts_trained(self) -> bool:
        """Whether each member starts from weights of its own, which have seen the data."""
        return bool(self.checkpoints or self.start_from)


class Train(Section):
    STAGE = Stage.PRETRAINING

    function: Annotated[str, AfterValidator(function_name)] | None = None
    """Your own file.py:function, which trains a member and returns its posterior."""
    params: Params = {}
    """Values for that function, which gets them as member.params."""
    epochs: Annotated[int, Field(ge=0, le=MOST_EPOCHS)] = 20
    """Epochs of pretraining. Tables: by their size. Pretrained: 5. From checkpoints: 0."""
    optimizer: OptimizerName = "sgd"
    """sgd, adam or adamw. Tables: adam. Your own datasets and pretrained networks: adamw."""
    lr: Rate | None = None
    """The initial learning rate. Absent: 0.1 for sgd, else 0.001; tables and fine-tuning differ."""
    final_lr: Rate | None = None
    """Pretraining's last learning rate, which the deep ensemble anneals to 0. Absent: lr / 2."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum, or Adam's first beta."""
    weight_decay: RateOrZero = 3e-4
    """Applied to every weight, in all phases. Tables: chosen on their training rows."""
    batch_size: TwoOrMore | None = None
    """Absent: 32 below 2,000 training rows, 64 below 20,000, else 128; more for big tables."""
    clip_norm: Positive | None = None
    """Clip the gradient to this norm. Absent: 1 for tables and your own datasets, else none."""
    beta_nll: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Regression: weigh a row's gradient by its predicted variance to this power. Tables: 0.5."""
    autocast: bool = True
    """Train in bfloat16 where that is faster. Weights and moments stay in float32."""
    checkpoint_seconds: Annotated[NonNegative, Changes(Stage.NONE)] = 30.0
    """Seconds between checkpoints, or more if they would take 2% of the time. 0: every step."""


class Swag(Section):
    STAGE = Stage.SWAG

    epochs: Annotated[int, Field(ge=1, le=MOST_EPOCHS), Changes(Stage.LATER_PHASES)] = 10
    """Epochs of each phase after pretraining. Tables: half of train.epochs. Pretrained: 5."""
    optimizer: Annotated[OptimizerName | None, Changes(Stage.OPTIMIZER)] = None
    """The optimizer of the SWAG phase. Absent: train.optimizer."""
    lr: Annotated[Rate | None, Changes(Stage.CONSTANT_LR, searched=True)] = None
    """The constant rate. Absent: validation rows choose, usually train.final_lr or a tenth."""
    snapshot_every: Annotated[Count | None, Changes(Stage.CONSTANT_LR)] = None
    """Batches between snapshots. Absent: one an epoch; for tables, 40 in all."""
    rank: Annotated[Rank, Changes(Stage.SWAG, searched=True)] = 20
    """K, the number of snapshots in the low-rank term. 0 is diagonal SWAG."""
    branchout: Annotated[str | None, Changes(Stage.SWAG, searched=True)] = None
    """Sample from this layer on; `multiswag layers` lists them. Absent: the whole network."""
    scale: Annotated[NonNegative | None, Changes(Stage.DRAWS, searched=True)] = None
    """Multiplies the covariance. Absent: chosen on validation rows; else 0.5, or 1 at rank 0."""
    window: Annotated[TwoOrMore | None, Changes(Stage.DRAWS)] = None
    """Use only the last snapshots, up to rank of them. Absent: all, unless it is chosen too."""
    centre: Centre = "final"
    """Take deviations from the final mean, or from the running mean at each snapshot."""


class Cyclic(Section):
    """The phase of fge and multiswa_cyclic."""

    STAGE = Stage.CYCLIC

    lr: Rate | None = None
    """The learning rate at a cycle's start, for fge and multiswa_cyclic. Absent: twice swag.lr."""
    final_lr: RateOrZero | None = None
    """The learning rate at its end, where the snapshot is taken. Absent: a hundredth of lr."""
    cycles: Annotated[int, Field(ge=2, le=MOST_MEMBERS)] = 4
    """Cycles in the phase."""


class Sampler(Section):
    """The phases of sgld, sghmc, csgld and csghmc."""

    STAGE = Stage.SAMPLER

    lr: Rate | None = None
    """The first step size of sgld, sghmc, csgld and csghmc. Absent: from the optimiser's lr."""
    temperature: RateOrZero | None = None
    """1 is the Bayesian posterior, and 0 adds no noise. Absent: 1 over the training rows."""
    friction: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The share of their velocity that sghmc and csghmc lose at each step."""
    cycles: MemberCount = 4
    """Cycles in the phase. sgld and sghmc have none, and take as many samples in all."""
    samples_per_cycle: Count = 3
    """Samples that are kept, spread over each cycle's sampling stage."""
    sampling_share: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The share of each cycle, at its end, that adds noise and takes samples."""
    cycle_weights: bool = False
    """Weigh cycles by their training likelihood. With many rows, one gets nearly all weight."""


class Dropout(Section):
    """The phases of mc_dropout and multiswa_dropout."""

    STAGE = Stage.DROPOUT

    rate: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The dropout rate that mc_dropout and multiswa_dropout give a network that has none."""


class Ensemble(Section):
    STAGE = Stage.SCORES

    members: MemberCount = 4
    """Networks trained independently. From checkpoints: one for each."""
    min_members: Annotated[MemberCount | None, Changes(Stage.NONE)] = None
    """Go on without members that diverge or keep failing, while this many remain. Absent: all."""
    methods: Annotated[Methods, Changes(Stage.REPORT)] = ["deep_ensemble", "multiswa", "multiswag"]
    """The methods to compare, or "all"."""


class Evaluate(Section):
    STAGE = Stage.PREDICTIONS

    samples: Annotated[int, Field(ge=1, le=10**6), Changes(Stage.DRAWS)] = 20
    """Weight samples drawn from each member."""
    bn_examples: Annotated[TwoOrMore | Literal["all"], Changes(Stage.DRAWS)] = 2048
    """Training rows on which batch norm is refreshed for each draw, or "all"."""
    shifts: Shifts = ["gaussian_blur"]
    """Corruptions, such as gaussian_blur or jpeg for images and typos for text; or "all"."""
    severities: Severities = [1, 3, 5]
    """The severities of those shifts, from 1 to 5."""
    batch_size: Count = 128
    """Test rows in a forward pass."""
    second_test: Annotated[OtherSource, Changes(Stage.INPUTS)] = None
    """Another table, folder or known set to test on. Its classes are matched by name."""
    ood: Annotated[OtherSource, Changes(Stage.INPUTS)] = None
    """Out-of-distribution inputs. Absent: the second test set's unknown classes."""
    root: Annotated[str | None, Changes(Stage.NONE)] = None
    """A folder with the files of those known sets. Absent: download to the cache."""
    coverage: Annotated[float, Field(gt=0, lt=1), Changes(Stage.SCORES)] = 0.95
    """The target coverage of conformal sets and intervals."""
    class_conditional: Annotated[bool | None, Changes(Stage.SCORES)] = None
    """Let conformal sets reach that coverage in every class. Absent: in each that has the rows."""
    pooled_temperature: Annotated[bool | None, Changes(Stage.SCORES)] = None
    """Apply a temperature to the members' average, not to each. Absent: true."""
    calibration_rows: Annotated[Rank, Changes(Stage.SCORES)] = 400
    """If a table has fewer validation rows than this, cross-validate on its training rows too."""
    examples: Annotated[bool | None, Changes(Stage.REPORT)] = None
    """Show some test rows' inputs and targets in the report. Absent: only for the known sets."""
    branchouts: Annotated[Names | None, Changes(Stage.REPORT)] = None
    """Score MultiSWAG at these branchouts too. Absent: the main layers, for small problems."""
    surface_points: Annotated[
        Literal[0] | Annotated[int, Field(ge=3, le=101)] | None, Changes(Stage.REPORT)
    ] = None
    """Points along each side of a loss surface; 0 draws none. Absent: 11 for small problems."""


class Resources(Section):
    STAGE = Stage.NONE

    engine: Literal["ray", "local"] = "ray"
    """ray, or local: one member at a time in this process, on a CPU or one GPU, without Ray."""
    workers: Count | None = None
    """The most workers that train or evaluate at once. Absent: all that fit."""
    cpus_per_member: Annotated[float, Field(ge=0.01, le=MOST_MEMBERS)] | None = None
    """A worker's CPUs and threads, or a fraction. Absent: 1, with more threads on a GPU."""
    gpus_per_member: Annotated[float, Field(ge=0, le=1)] | None = None
    """Absent: 1 where there are GPUs. A fraction shares a GPU; 0 trains on CPUs."""
    accelerator: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """Use only nodes with this one of Ray's accelerator types, such as H100."""
    labels: Annotated[dict[str, Name], AfterValidator(label_selector)] = {}
    """Use only nodes with these Ray labels. A value may also be in(a,b), !a or !in(a,b)."""
    workers_per_member: MemberCount = 1
    """Train each member data-parallel on this many workers, each with the CPUs and GPU above."""
    members_per_worker: Count | None = None
    """Stack up to this many members in a worker. Absent: 1 on CPUs; small ones fill a GPU."""
    wait_minutes: NonNegative | None = None
    """How long to wait for nodes that fit. Absent: 10 if the cluster autoscales or loses them."""

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.engine == "local" and self.workers_per_member > 1:
            raise ValueError(
                f"workers_per_member is {self.workers_per_member}, and the local engine has one "
                'worker: set it to 1, or set resources.engine = "ray"'
            )
        return self
