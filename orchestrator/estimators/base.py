"""What the classifier and the regressor share: fitting, predicting, the report and the export."""

import copy
import io
import os
import pickle
import re
import sys
import threading
import warnings
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from members import Predictor
from members.ambient import default_state, in_turn
from members.data.preprocessing.cells import column_name, parsed
from members.data.preprocessing.layout import as_pandas
from members.data.preprocessing.tables import TableFormat
from members.errors import InputError
from members.evaluation.calibration.conformal import least_rows
from orchestrator import locations, pipeline
from orchestrator.data.frames import categorical_names
from orchestrator.deploy import exporting
from orchestrator.estimators.frames import table_of, target_names
from orchestrator.estimators.migrations import PICKLE_FORMAT, upgrade_pickle
from orchestrator.evaluator.refitting import MOST_STACKED
from orchestrator.settings import Experiment
from orchestrator.store.runs import RunFolder

TRAIN, TEST, RUN = "train.parquet", "test.parquet", "run"
# The attributes that hold an `Experiment`.
_SETTINGS = {"experiment_", "_given"}
# Notes that describe the test split, which in `fit` is only the row from `_placeholder`.
_OF_THE_PLACEHOLDER = re.compile(r"\bthe test split\b|\btest rows\b|^(Groups of|By) '")


class MultiSWAGEstimator(BaseEstimator, ABC):
    """The parameters are described in `MultiSWAGRegressor`."""

    def __init__(
        self,
        *,
        members: int = 4,
        method: str = "multiswag",
        epochs: int | None = None,
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        coverage: float = 0.95,
        settings: Mapping[str, Any] | None = None,
        address: str | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.members = members
        self.method = method
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.coverage = coverage
        self.settings = settings
        self.address = address
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Hold the settings as plain values, and leave out the run, which has the training rows."""
        state = super().__getstate__() | {"_version": PICKLE_FORMAT}
        state.pop("_archive", None)
        for name in state.keys() & _SETTINGS:
            state[name] = state[name].model_dump(exclude_unset=True)
        if state.pop("_quotes_cells", False):
            predictor = copy.deepcopy(self.predictor_)
            predictor.bundle = replace(predictor.bundle, reference=None)
            state |= {"predictor_": predictor, "notes_": []}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(upgrade_pickle(state))
        if (version := state.pop("_version")) > PICKLE_FORMAT:
            raise InputError.too_new("the pickle", version, PICKLE_FORMAT)
        for name in state.keys() & _SETTINGS:
            state[name] = Experiment(**state[name])
        super().__setstate__(state)

    def __copy__(self) -> Self:
        """Copy the attributes, with the run that a pickle would leave out."""
        copied: Self = object.__new__(type(self))
        copied.__dict__.update(vars(self))
        return copied

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = object.__new__(type(self))
        copied.__dict__.update(copy.deepcopy(vars(self), memo))
        return copied

    @abstractmethod
    def _targets(self, y: Any, fitting: bool) -> tuple[str, NDArray[Any]]:
        """Check y, and return the task and a column of values for each target."""

    @in_turn("workflow")
    def fit(self, X: Any, y: Any) -> Self:
        """Train on X and y. A tenth of the rows choose settings and calibrate; none is tested."""
        X, y = as_pandas(X), as_pandas(y)
        table = table_of(self, X, fitting=True)
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        task, values = self._targets(y, fitting=True)
        check_consistent_length(table, values)
        self._target_names = target_names(y, values.shape[1], table)
        is_frame = isinstance(X, pd.DataFrame)
        codes = categorical_names(X.set_axis(table.columns, axis=1)) if is_frame else []
        codes += self._target_names if task == "classification" else []
        given = self._experiment(task, codes)
        with TemporaryDirectory() as scratch, self._quiet(), default_state():
            folder = Path(scratch)
            rows = self._labelled(table, values)
            rows.to_parquet(folder / TRAIN)
            _placeholder(rows, given).to_parquet(folder / TEST)
            # The rows are in memory already, and the folder does not outlive the fit.
            experiment = given.override(_paths_in(folder) | {"data.stream": False})
            with (
                _as_of_fit(folder),
                pipeline.opened(experiment, folder / RUN, address=self.address) as session,
            ):
                session.train()
                notes = [*session.data.notes[1:], *session.plan.notes]
            model = exporting.export(folder / RUN, folder / "model")
            loaded = Predictor.load(model, trust_code=True)  # Any code is what `settings` named.
            # A pickle holds the weights, and so outlives the folder.
            self.predictor_: Predictor = pickle.loads(pickle.dumps(loaded))
            self.experiment_ = RunFolder(folder / RUN).experiment.override(_paths_in(Path()))
            self.notes_ = [note for note in notes if not _OF_THE_PLACEHOLDER.search(note)]
            self._given, self._archive = given, _zipped(folder, skipped="model")
            self._quotes_cells = False
        return self

    def predict_distribution(self, X: Any) -> Any:
        """Return the `Prediction` or `RegressionPrediction` for each row."""
        check_is_fitted(self, "predictor_")
        form = self.predictor_.bundle.preprocessing
        assert isinstance(form, TableFormat)
        return self.predictor_.predict(form.matched(table_of(self, X, fitting=False)))

    def predict_uncertainty(self, X: Any) -> pd.DataFrame:
        """Return each row's `total` uncertainty, and its `aleatoric` and `epistemic` parts.

        They are entropies in nats for classes, and else variances. One draw has no epistemic part.
        With several targets, each part has a column for each.
        """
        found = self.predict_distribution(X)
        parts = {kind: getattr(found, kind) for kind in ("total", "aleatoric", "epistemic")}
        index = X.index if isinstance(X, pd.DataFrame) else None
        unknown = np.full(found.total.shape, np.nan)
        frames = {
            kind: pd.DataFrame(unknown if one is None else one.numpy(), index, self._target_names)
            for kind, one in parts.items()
        }
        whole = pd.concat(frames, axis=1)
        return whole if len(self._target_names) > 1 else whole.droplevel(1, axis=1)

    def outside_training(self, X: Any) -> NDArray[np.object_]:
        """Name the columns in which each row is unlike any in training, or give "" for none.

        Such a row's interval or set is wider. Far from training, its interval is NaN, and its set
        has every class.
        """
        found = self.predict_distribution(X)
        return np.array(self.predictor_.outside_training(found), object)

    def export(self, out: str | os.PathLike[str], **options: Any) -> Path:
        """Write a predictor's folder, as `multiswag.export` does with the same `options`.

        After unpickling, it writes `predictor_`, so the method and the settings cannot change.
        """
        check_is_fitted(self, "predictor_")
        if options.get("method") == self.predictor_.bundle.about["method"]:
            del options["method"]  # It keeps any temperature that `fit` gave it.
        if not hasattr(self, "_archive"):
            options.pop("device", None)  # Nothing is drawn.
            if any([options.pop("method", None), options.pop("overrides", None)]):
                raise _unpickled("another method or other settings", "export without them")
            return exporting.export_predictor(self.predictor_, out, **options)
        with self._unpacked() as folder:
            changed = self.experiment_.override(options.pop("overrides", ()))
            overrides = changed.override(_paths_in(folder)).model_dump(exclude_unset=True)
            return exporting.export(folder / RUN, out, overrides=overrides, **options)

    @in_turn("workflow")
    def report(self, X: Any, y: Any, out: str | os.PathLike[str]) -> pd.DataFrame:
        """Test on X and y beside the deep ensemble, and return the rows of `results.csv`.

        The new folder `out` gets `report.html`, and is a whole run, with the rows in `out/data`.
        """
        check_is_fitted(self, "predictor_")
        if not hasattr(self, "_archive"):
            raise _unpickled("a report", "call report before pickling")
        with self._unpacked() as folder, self._quiet():
            table, (_, values) = table_of(self, X, fitting=False), self._targets(y, fitting=False)
            check_consistent_length(table, values)
            if locations.is_in_use(out := Path(out).absolute()):
                raise InputError(f"{out} is in use: remove it, or give another folder")
            self._labelled(table, values).to_parquet(folder / TEST)
            train = self.experiment_.train
            changes = {
                "ensemble.methods": list(
                    dict.fromkeys([*Experiment().ensemble.methods, self.method])
                ),
                "train.epochs": train.epochs,
                "train.weight_decay": train.weight_decay,
                "reuse": [folder / RUN],
            }
            experiment = self._given.override(_paths_in(folder) | changes)
            results = pipeline.run(experiment, out, address=self.address)
            for name in (TRAIN, TEST):
                locations.write(out / "data" / name, (folder / name).read_bytes())
            # Opening the folder records where the rows now are.
            moved = experiment.override(_paths_in(out / "data") | {"reuse": []})
            with pipeline.opened(moved, out, address=self.address):
                return results

    def _experiment(self, task: str, categorical: list[str]) -> Experiment:
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        names = self._target_names
        train = {"epochs": self.epochs, "lr": self.learning_rate, "weight_decay": self.weight_decay}
        experiment = Experiment(
            seed=seed,
            data={"task": task, "target": names[0] if len(names) == 1 else names},
            train={key: value for key, value in train.items() if value is not None},
            ensemble={"members": self.members, "methods": [self.method]},
            evaluate={"coverage": self.coverage},
        )
        if not self.address:
            local = {"engine": "local", "members_per_worker": min(self.members, MOST_STACKED)}
            experiment = experiment.override({"resources": local})
        experiment = experiment.override(dict(_dotted(self.settings or {})))
        categorical = list(dict.fromkeys([*categorical, *experiment.data.categorical]))
        return experiment.override({"data.categorical": categorical})

    def _too_few_rows(self) -> InputError:
        coverage = self.experiment_.evaluate.coverage
        return InputError(
            f"conformal prediction at a coverage of {coverage:g} needs {least_rows(coverage)} "
            "validation rows: fit on more rows, lower coverage, or raise data.validation_fraction"
        )

    def _labelled(self, table: pd.DataFrame, values: NDArray[Any]) -> pd.DataFrame:
        return table.join(pd.DataFrame(values, columns=self._target_names))

    @contextmanager
    def _unpacked(self) -> Iterator[Path]:
        with TemporaryDirectory() as scratch:
            zipfile.ZipFile(io.BytesIO(self._archive)).extractall(scratch)
            yield Path(scratch)

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        """Hide progress unless `verbose`. Warnings, which also go to stderr, are shown after."""
        hidden = nullcontext() if self.verbose else _muted()
        with warnings.catch_warnings(record=True) as caught, hidden:
            yield
        for one in caught:
            warnings.showwarning(one.message, one.category, one.filename, one.lineno)


class _Muting:
    """Stands in for standard error, and drops what the thread `muted` writes."""

    def __init__(self) -> None:
        self.muted: int | None = threading.get_ident()
        self._shown, self._hidden = sys.stderr, io.StringIO()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hidden if threading.get_ident() == self.muted else self._shown, name)


@contextmanager
def _muted() -> Iterator[None]:
    stream: Any = _Muting()
    try:
        with redirect_stderr(stream):
            yield
    finally:
        stream.muted = None  # A logging handler that was made meanwhile keeps the stream.


@contextmanager
def _as_of_fit(folder: Path) -> Iterator[None]:
    """Word an error about the rows for a caller who gave no file."""
    try:
        yield
    except InputError as error:
        if not str(error).startswith(start := f"data.source: {folder / TRAIN}: "):
            raise
        cause = str(error).removeprefix(start)
        hint = ". An estimator takes such keys in its dict `settings`" if "data." in cause else ""
        raise InputError(cause + hint) from error


def _unpickled(wanted: str, remedy: str) -> InputError:
    return InputError(
        f"this estimator was unpickled, and a pickle leaves out the training rows that are needed "
        f"for {wanted}: {remedy}, or fit it again"
    )


def _placeholder(rows: pd.DataFrame, experiment: Experiment) -> pd.DataFrame:
    """Return a test row, since a run needs one: the fullest training row. It is never scored."""
    folded = {name.casefold(): name for name in rows.columns}
    given = (column_name(name or "") for name in (experiment.data.group, experiment.data.weight))
    group, weight = (name if name in rows else folded.get(name.casefold()) for name in given)
    if weight and (is_trained := parsed(rows[weight])[0] != 0).any():
        rows = rows[is_trained].assign(**{weight: 1.0})
    row = rows.iloc[[int(rows.count(axis=1).argmax())]]
    return row.assign(**{group: "no training row's group"}) if group else row


def _dotted(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Split a section given as a dict into its keys, or it would replace the whole section."""
    for key, value in settings.items():
        if isinstance(value, Mapping) and "." not in key:
            yield from ((f"{key}.{name}", one) for name, one in value.items())
        else:
            yield key, value


def _paths_in(folder: Path) -> dict[str, Any]:
    return {"data.source": folder / TRAIN, "data.test_source": folder / TEST}


def _zipped(folder: Path, skipped: str) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for path in folder.rglob("*"):
            if path.is_file() and not path.is_relative_to(folder / skipped):
                archive.write(path, path.relative_to(folder))
    return content.getvalue()
