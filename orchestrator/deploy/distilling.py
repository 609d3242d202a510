"""`multiswag distill`: train one network on a run's predictions, and export it as a predictor."""

import math
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from members import Predictor
from members.ambient import default_state, in_turn
from members.data.batches import Batches
from members.data.made_up import inputs_of, made_up, with_inputs
from members.data.preprocessing.texts import TextFormat
from members.deploy import drift
from members.deploy.bundle import Bundle, read_base, read_weights, weight_files
from members.deploy.recalibration import FreshRows, refitted
from members.errors import InputError, error_context
from members.evaluation.calibration.conformal import least_rows
from members.evaluation.calibration.temperature import fit_temperature
from members.evaluation.metrics import nll
from members.likelihoods.distilled import Distilled
from members.nn.devices import worker_numerics
from members.nn.models import assign, cpu_copy, state_of, widened
from members.posteriors.base import Base
from members.seeds import derive_seed, seeded_generator
from members.training import schedules
from members.training.trainer import NOISY_SLACK, Trainer
from orchestrator import locations
from orchestrator.data import Dataset
from orchestrator.data.dataset import as_tensor, check_fits
from orchestrator.deploy import exporting
from orchestrator.deploy.inputs import TableOptions, read_chunks
from orchestrator.locations import Address
from orchestrator.methods import PRETRAIN
from orchestrator.planning.plan import Plan
from orchestrator.settings.experiment import Overrides


class Teaching(NamedTuple):
    """How a student of one kind of data is trained.

    `made_up` counts the made-up inputs for each real one, and `steps` is the least number of steps.
    A lower `lr_share` of the members' learning rate keeps more of the first member's weights.
    """

    made_up: int
    steps: int
    temperature: float = 1.0
    lr_share: float = 1.0
    least_batch_size: int = 1


# A temperature helped on text, made no difference on tables, and did harm on images.
TEACHING = {
    "table": Teaching(100, 8000, lr_share=0.3, least_batch_size=128),
    "images": Teaching(20, 6000),
    "text": Teaching(3, 500, temperature=3),
}
# The most training rows that are taken, and the most that are made up by default.
MOST_REAL, MOST_MADE_UP = 200_000, 100_000
# The ensemble predicts this many batches with each set of weights, before it loads the next.
BATCHES_AT_ONCE = 8
# A quick prediction is repeated for this long, and its least time counts.
LEAST_SECONDS = 0.1


class Measured(NamedTuple):
    """The NLL on the test rows, and the seconds that predicting them took."""

    nll: float
    seconds: float


class Kept(NamedTuple):
    """`single` is the mean over the members' networks, each alone with its own temperature."""

    rows: int
    single: Measured
    ensemble: Measured
    student: Measured

    @property
    def share(self) -> float | None:
        """The student's share of the ensemble's gain over one network, if there is a gain."""
        gain = self.single.nll - self.ensemble.nll
        return (self.single.nll - self.student.nll) / gain if gain > 0 else None


@in_turn("workflow")
@default_state()
def distill(
    run: Address,
    out: str | Path,
    *,
    unlabelled: Path | None = None,
    options: TableOptions = TableOptions(),  # noqa: B008
    invented: int | None = None,
    steps: int | None = None,
    method: str | None = None,
    overrides: Overrides = (),
    device: str | None = None,
    abstain: float | None = None,
    format: str = "pytorch",
) -> Kept:
    """Write the student's folder. `invented` counts made-up inputs; the rest is as in `export`."""
    out = exporting.checked_out(out, format)
    source, facts, bundle = exporting.opened(run, method, overrides, device)
    exporting.check_options(bundle, abstain, format)
    plan, data = source.load("the student is trained and scored on it")
    own_facts = facts.methods[source.method.name]
    _check(plan, data, len(source.members) * own_facts.draws)
    real = _real_rows(plan, data, bundle, unlabelled, options, source.device)
    with tempfile.TemporaryDirectory() as name, exporting.new_folder(out) as folder:
        scratch = Path(name)
        opened = partial(Predictor, scratch.joinpath, True, None, source.device)
        bundle = exporting.write_weights(scratch, source, bundle, own_facts)
        # Members that are one network each start the student, and show what it has to beat.
        plain = bundle
        if methods := [one for one in ("deep_ensemble", "multiswa") if one in plan.scored]:
            one_draw = source.for_method(methods[0]), bundle, own_facts._replace(draws=1)
            plain = exporting.write_weights(scratch, *one_draw)
        with worker_numerics(torch.get_num_threads()):
            rows = _lessons(opened(bundle), real, plan, data, invented)
            model, base = _starting_student(plain, scratch, plan, source.device)
            _train(model, rows, plan, data, steps, source.device)
        own = {name: one for name, one in state_of(model).items() if name not in base.tensors}
        files = dict(weight_files([cpu_copy(own), {}]))
        for file, content in files.items():
            locations.write(folder / file, content)
        if plain.base:
            shutil.copyfile(scratch / plain.base, folder / plain.base)
        student = replace(_as_student(plain), members=[list(files)], shares=[[1.0]])
        student = replace(
            student, about=bundle.about | {"method": f"distilled {source.method.name}"}
        )
        learner = partial(Predictor, folder.joinpath, True, None, source.device)
        student = _calibrated(learner(student), plan, data)
        singles = [_alone(opened(_one_network(plain, one)), plan, data) for one in plain.members]
        single = Measured(*map(fmean, zip(*singles, strict=True)))
        both = (_measured(one, plan, data) for one in (opened(bundle), learner(student)))
        kept = Kept(data.rows("test"), single, *both)
        with suppress(InputError):  # The student is kept, and the error is raised below.
            student = student.abstaining(abstain)
        exporting.describe(folder, student, source, facts, format)
    with error_context(f"the student is written to {out}, but does not abstain"):
        student.abstaining(abstain)
    return kept


def _check(plan: Plan, data: Dataset, networks: int) -> None:
    if data.USER_DEFINED or plan.experiment.own_training or plan.summarises:
        raise InputError(
            "distill needs a table, texts or images that multiswag's own loop trained on, and "
            "whose predictions the run did not have to summarise"
        )
    if networks == 1:
        raise InputError("this is one network already: export it")
    if (network := plan.network).code and not network.head(network.build()):
        raise InputError(f"a student has more outputs, so {network.name} must take num_classes")
    if (rows := data.rows("validation")) < (least := least_rows(plan.experiment.evaluate.coverage)):
        raise InputError(f"a student is calibrated on {least} validation rows; the run has {rows}")


def _real_rows(
    plan: Plan,
    data: Dataset,
    bundle: Bundle,
    unlabelled: Path | None,
    options: TableOptions,
    device: torch.device,
) -> Batches:
    """Return the training rows, and any unlabelled ones after them."""
    rows = data.batches("train", plan.batch_size, device).sample(MOST_REAL, plan.experiment.seed)
    parts, form, notes = [inputs_of(rows)], bundle.input_format, list[str]()
    options.check(bundle)
    with error_context("--unlabelled"):
        for chunk in read_chunks(bundle, unlabelled, options, notes) if unlabelled else ():
            encoded, known = as_tensor(chunk.encoded), form.training_range
            if isinstance(form, TextFormat):
                parts.append(form.strings(form.matched(chunk.kept)))
            else:
                parts.append(known.filled(encoded) if known else encoded)
            check_fits(3 * sum(one.nbytes for one in parts), "its inputs", "give fewer")
    print(*notes, sep="\n", end="\n" * bool(notes), file=sys.stderr)
    return with_inputs(rows, _joined(parts))


def _lessons(
    teacher: Predictor, real: Batches, plan: Plan, data: Dataset, count: int | None
) -> Batches:
    """Return the real and the made-up rows, with targets from the ensemble's predictions."""
    seed, inputs = plan.experiment.seed, [inputs_of(real)]
    if count is None:
        count = min(TEACHING[data.KIND].made_up * real.rows, MOST_MADE_UP)
    size = 2 * inputs[0].nbytes * (count + real.rows) // real.rows
    check_fits(size, f"{count:,} made-up inputs", "lower --made-up")
    inputs += [made_up(real, data.preprocessing, count, seed)] if count else []
    rows = with_inputs(real, _joined(inputs))
    likelihood, generator = Distilled(data.likelihood), seeded_generator(seed, "lessons")
    batches = iter(replace(rows, batch_size=plan.experiment.evaluate.batch_size))
    total = math.ceil(rows.rows / plan.experiment.evaluate.batch_size / BATCHES_AT_ONCE)
    parts = iter(lambda: [batch for batch, _ in islice(batches, BATCHES_AT_ONCE)], [])
    each = _shown(parts, f"Predicting {rows.rows:,} inputs", total)
    lessons = torch.cat(
        [likelihood.lesson(teacher.predict_batches(one), generator) for one in each]
    )
    targets = rows.PER_ROW[0]
    return replace(rows, **{targets: lessons.to(getattr(rows, targets).device)})


def _as_student(bundle: Bundle) -> Bundle:
    likelihood: Any = Distilled(bundle.likelihood)
    network = replace(bundle.network, outputs=likelihood.outputs)
    return replace(bundle, network=network, likelihood=likelihood, temperature=None, pooled=False)


def _starting_student(
    plain: Bundle, folder: Path, plan: Plan, device: torch.device
) -> tuple[nn.Module, Base]:
    """Build the student with the first member's weights, and with more outputs."""
    network, opener = _as_student(plain).network, folder.joinpath
    base = read_base(opener, plain.base) if plain.base else Base()
    model = network.build(plan.experiment.seed, 0, device, base)
    trunk, branch = (read_weights(opener, name) for name in plain.members[0][:2])
    assign(state_of(model), widened(trunk | branch, state_of(model)))
    return model, base


def _train(
    model: nn.Module, rows: Any, plan: Plan, data: Dataset, steps: int | None, device: torch.device
) -> None:
    """Train as in pretraining, but without dropout, and with a learning rate that falls to 0."""
    train, recipe, teaching = plan.experiment.train, plan.recipes[PRETRAIN], TEACHING[data.KIND]
    rows = replace(rows, batch_size=max(plan.batch_size, teaching.least_batch_size))
    member_steps = (train.epochs + plan.experiment.swag.epochs) * plan.size.batches
    if data.KIND == "table":  # Its weight decay stands for a prior, which more rows outweigh.
        recipe = replace(recipe, weight_decay=recipe.weight_decay * data.rows("train") / rows.rows)
    elif data.KIND == "images":  # The ensemble predicted each image as it is.
        rows = replace(rows, augment="none")
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):  # The ensemble predicted without it.
            layer.p = 0.0
    epochs = math.ceil((steps or max(2 * member_steps, teaching.steps)) / len(rows))
    falling = partial(schedules.anneal, lr=teaching.lr_share * (train.lr or 0.0))
    trainer = Trainer(
        model,
        rows,
        replace(recipe, epochs=epochs, schedule=falling, factors={}, slack=NOISY_SLACK),
        derive_seed(plan.experiment.seed, "student"),
        loss=partial(
            Distilled(data.likelihood).loss, beta=train.beta_nll, temperature=teaching.temperature
        ),
        autocast=plan.autocasts_on(device),
        replays=plan.replays_on(device),
    )
    for _ in _shown(trainer.steps(), "Training the student", trainer.total_steps):
        pass


def _calibrated(student: Predictor, plan: Plan, data: Dataset) -> Bundle:
    """Calibrate on the validation rows. What is known of later dates stays the ensemble's."""
    inputs, targets = _split(plan, data, "validation")
    measures = np.vstack([drift.of_batch(student.bundle.input_format, one) for one in inputs])
    rows = FreshRows(student.predict_batches(inputs), targets)
    return refitted(student.bundle, rows, measures, data.sample("validation"))


def _one_network(bundle: Bundle, member: list[str]) -> Bundle:
    return replace(bundle, members=[member[:2]], shares=[[1.0]], temperature=None)


def _alone(network: Predictor, plan: Plan, data: Dataset) -> Measured:
    inputs, targets = _split(plan, data, "validation")
    return _measured(
        network, plan, data, fit_temperature([network.predict_batches(inputs)], targets)
    )


def _measured(predictor: Predictor, plan: Plan, data: Dataset, temperature: float = 1) -> Measured:
    inputs, targets = _split(plan, data, "test")
    predictor.predict_batches(inputs[:1])  # The first call prepares the network.
    times: list[float] = []
    while sum(times) < LEAST_SECONDS:
        start = time.perf_counter()
        prediction = predictor.predict_batches(inputs)
        times.append(time.perf_counter() - start)
    score = nll(prediction.tempered(temperature), targets, data.sample("test")).value
    assert score is not None
    return Measured(score, min(times))


def _split(plan: Plan, data: Dataset, split: str) -> tuple[list[Any], Tensor]:
    inputs, targets = zip(*data.batches(split, plan.experiment.evaluate.batch_size), strict=True)
    return list(inputs), torch.cat(targets)


def _joined(parts: list[Any]) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)


def _shown(items: Iterator[Any], what: str, total: int) -> Iterator[Any]:
    console = Console(stderr=True)
    yield from track(items, what, total, console=console, disable=not console.is_interactive)
