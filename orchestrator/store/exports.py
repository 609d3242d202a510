"""What a run stores so that it can be exported without its data, and whether that is current."""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from members import files
from members.deploy.bundle import Bundle, opener_of
from members.deploy.drift import Reference
from members.errors import DamagedError
from orchestrator import locations
from orchestrator.methods import METHODS
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import settings_of
from orchestrator.stages import Stage
from orchestrator.store.choices import CHOICE_FILE, GAPS_FILE
from orchestrator.store.folder import identity
from orchestrator.store.runs import RunFolder

EXPORT_FILE, EXPORT_FORMAT = "export.json", 1
# The settings that change no method's draws or calibration. Digests stand in for those of INPUTS.
_IGNORED = settings_of(Stage.NONE, Stage.INPUTS, Stage.REPORT, Stage.TRIALS, Stage.SEARCH)
_IGNORED |= {"evaluate.shifts", "evaluate.severities"}


class NotStored(Exception):
    """The folder lacks something that only the data can give. The message says what."""


class MethodFacts(NamedTuple):
    """A method's number of `draws` for each member, and the result of its phase's `inspect`.

    `plain` has its `Bundle.fitted_entries`. `tempered_if_needed` has those of an export that may
    add a temperature, which only the default method's and the recommended one's may.
    """

    draws: int
    inspected: Any
    plain: dict[str, Any]
    tempered_if_needed: dict[str, Any] | None


class ExportFacts(NamedTuple):
    """All that an export takes from the data, as JSON values. They are summaries, and never rows.

    `manifest` and `texts` are those of a `Bundle` without members or code. Its drift reference has
    the inputs' measures, and each method's has the uncertainties. `outline` has the shapes of a
    batch, if the network was given as a Python object.
    """

    manifest: dict[str, Any]
    texts: dict[str, str]
    outline: Any
    methods: dict[str, MethodFacts]

    def bundle(self, method: str, may_temper: bool) -> Bundle:
        """Describe the method's predictor, apart from its weights and the user's code."""
        own = self.methods[method]
        fitted = own.tempered_if_needed if may_temper else own.plain
        assert fitted
        texts = opener_of({name: text.encode() for name, text in self.texts.items()})
        bundle = Bundle.from_json(self.manifest | fitted, texts)
        if not bundle.reference:
            return bundle
        inputs = Reference(**self.manifest["reference"])
        return replace(bundle, reference=inputs.joined(bundle.reference))


def write_facts(folder: RunFolder, facts: ExportFacts, members: list[int]) -> None:
    """Store the facts, with all that they depend on."""
    methods = {name: one._asdict() for name, one in facts.methods.items()}
    content = {
        "settings": _deciding(folder.experiment),
        "held_out": _held_out_checksum(folder),
        "posteriors": {name: _posteriors(folder, name, members) for name in methods},
        "facts": facts._asdict() | {"methods": methods},
    }
    stored = {"format": EXPORT_FORMAT, "checksum": _checksum(content), "content": content}
    folder.write(folder.path / EXPORT_FILE, json.dumps(stored, separators=(",", ":")).encode())


def read_facts(
    folder: RunFolder, experiment: Experiment, members: list[int], methods: Mapping[str, bool]
) -> ExportFacts:
    """Return the stored facts. Raise `NotStored` unless the data would give the same now.

    `methods` are those that are wanted, each with whether its export may add a temperature.
    """
    content = _content(folder)
    then = _deciding(Experiment()) | content["settings"]  # A later release may have more settings.
    for key, value in _deciding(experiment).items():
        if value != then[key]:
            raise NotStored(f"the run was calibrated with {key} = {then[key]!r}, not {value!r}")
    stored = {name: MethodFacts(**one) for name, one in content["facts"]["methods"].items()}
    for name, may_temper in methods.items():
        if name not in stored or (may_temper and not stored[name].tempered_if_needed):
            raise NotStored(f"the run has stored no calibration for this export of {name}")
        if _posteriors(folder, name, members) != content["posteriors"][name]:
            raise NotStored("the run's members have changed since it was calibrated")
    if _held_out_checksum(folder) != content["held_out"]:
        raise NotStored("the run's data or choices have changed since it was calibrated")
    return ExportFacts(**content["facts"] | {"methods": stored})


def _content(folder: RunFolder) -> dict[str, Any]:
    path = folder.path / EXPORT_FILE
    if not folder.calibration.same_draws:
        raise NotStored("an earlier release began the run, and stored no calibration")
    try:
        stored = json.loads(locations.read(path))
        if stored["format"] > EXPORT_FORMAT:
            raise NotStored(f"a later release of multiswag wrote {path}")
        if _checksum(stored["content"]) != stored["checksum"]:
            raise ValueError("it does not match its checksum")
    except FileNotFoundError:
        if not folder.record["evaluated"]:
            raise NotStored("the run was not evaluated, so it has no calibration") from None
        raise NotStored(
            f"the run has no {EXPORT_FILE} with its calibration (`multiswag evaluate` writes it)"
        ) from None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise NotStored(f"{path}, which holds the run's calibration, is damaged") from error
    return dict(stored["content"])


def _deciding(experiment: Experiment) -> dict[str, Any]:
    return {key: value for key, value in identity(experiment).items() if key not in _IGNORED}


def _held_out_checksum(folder: RunFolder) -> int:
    """Hash the data's description, and what its validation rows have chosen."""
    found = [folder.record.get(key) for key in ("data", "chosen", "calibration")]
    for name, kind in ((CHOICE_FILE, "choice"), (GAPS_FILE, "set of gaps")):
        with suppress(FileNotFoundError, DamagedError):  # Calibrating reports it, if it matters.
            found.append(files.read_header(folder.path / name, kind)["checksum"])
    return _checksum(found)


def _posteriors(folder: RunFolder, method: str, members: list[int]) -> list[list[int]]:
    return [[member, folder.checksum(member, METHODS[method].phase.name)] for member in members]


def _checksum(values: Any) -> int:
    return zlib.crc32(json.dumps(values).encode())
