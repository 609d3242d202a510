"""Write the reference of the settings, the commands and the Python interface from the code."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import typer

import multiswag
from members.data.shifts import SHIFTS
from orchestrator import cli
from orchestrator.settings.experiment import PRESETS
from orchestrator.settings.limits import written
from orchestrator.settings.template import meanings

_ESTIMATOR = "predict_uncertainty predict_distribution outside_training report export"
# The attributes that users may rely on. The classes' other attributes serve multiswag itself.
ATTRIBUTES = {
    "multiswag.Experiment": "load override",
    "multiswag.Predictor": "load predict update columns outside_training abstains drift "
    "task classes calibration",
    "multiswag.Prediction": "mean variance total aleatoric epistemic draws log_prob",
    "multiswag.RegressionPrediction": "mean std lower upper total aleatoric epistemic draws "
    "quantile cdf log_prob crps",
    "multiswag.Calibration": "fit conformal_set conformal_interval credible_interval",
    "multiswag.SWAG": "collect snapshots posterior follow_unfrozen state_dict load_state_dict",
    "multiswag.Posterior": "mean variance rank snapshots from_model at_mean sample log_prob "
    "save load",
    "multiswag.Mixture": "predict log_prob",
    "multiswag.MultiSWAGRegressor": f"fit predict predict_interval {_ESTIMATOR}",
    "multiswag.MultiSWAGClassifier": f"fit predict predict_proba predict_set {_ESTIMATOR}",
    "multiswag.lightning.SWAGCallback": "",
    "multiswag.transformers.SWAGCallback": "",
    "multiswag.transformers.last_checkpoint": "",
    "members.integrations.phase.PhaseCallback": "posterior start_posterior snapshots",
}
# Users get these from a function, so their constructors are not shown.
MADE_BY_MULTISWAG = ("Predictor", "Prediction", "RegressionPrediction", "Calibration", "Posterior")
TYPES = {"integer": "whole number", "string": "text", "boolean": "true or false", "object": "table"}
BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
}


def settings() -> str:
    """A table for each section of an experiment, then the shifts and the presets."""
    schema, usual = multiswag.Experiment.model_json_schema(), multiswag.Experiment()
    tables: dict[str, list[str]] = {}
    for key, default in usual.flat().items():
        section, _, name = key.rpartition(".")
        owner = _definition(schema["properties"][section], schema) if section else schema
        field = owner["properties"][name]
        shown = "" if default is None else f"`{json.dumps(default)}`"
        meaning = meanings(getattr(usual, section) if section else usual)[name].replace("*", r"\*")
        row = f"| `{key}` | {shown} | {meaning} | {_values(field, schema)} |"
        tables.setdefault(f"[{section}]" if section else "Top level", []).append(row)
    header = "| Setting | Default | Meaning | Values |\n| --- | --- | --- | --- |"
    sections = ["\n".join([f"## {title}\n", header, *rows]) for title, rows in tables.items()]
    return "\n\n".join([*sections, _shifts(), _presets()])


def _definition(field: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    return schema["$defs"][field["$ref"].rpartition("/")[2]] if "$ref" in field else field


def _values(field: dict[str, Any], schema: dict[str, Any]) -> str:
    """Say in words what a field's JSON schema allows."""
    field = _definition(field, schema)
    if forms := field.get("anyOf") or field.get("oneOf"):
        given = [form for form in forms if form.get("type") != "null"]
        return "; or ".join(dict.fromkeys(_values(form, schema) for form in given))
    if "enum" in field or "const" in field:
        return ", ".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
    if field["type"] == "array":
        return f"list ({_values(field['items'], schema)})"
    if "points" in field.get("properties", ()):
        return "range"
    bounds = [f"{words} {_number(field[key])}" for key, words in BOUNDS.items() if key in field]
    return ", ".join([TYPES.get(field["type"], field["type"]), *bounds])


def _number(value: float) -> str:
    """Write a bound as the error messages do."""
    return f"{value:.2g}" if value < 1 else written(value)


def _shifts() -> str:
    lines = ["## Shifts", "", "| Shift | Severities 1 to 5 |", "| --- | --- |"]
    for name, shift in SHIFTS.items():
        lines.append(f"| `{name}` | {', '.join(map(shift.strength.format, shift.levels))} |")
    return "\n".join(lines)


def _presets() -> str:
    lines = ["## Presets", "", "| Preset | Description |", "| --- | --- |"]
    for name, path in PRESETS.items():
        text = path.read_text(encoding="utf-8").splitlines()
        comments = itertools.takewhile(lambda line: line.startswith("# "), text)
        lines.append(f"| `{name}` | {' '.join(line[2:] for line in comments)} |")
    return "\n".join(lines)


def commands() -> str:
    """Each command's `--help`."""
    return "\n\n".join(_helps(typer.main.get_command(cli.app), "multiswag"))


def _helps(command: Any, name: str) -> Iterator[str]:
    context = typer.Context(command, info_name=name, terminal_width=96)
    yield f"## {name}\n\n```text\n{command.get_help(context)}\n```"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _helps(subcommand, f"{name} {word}")


def python() -> str:
    """A directive for each public name, which mkdocstrings replaces with its docstrings."""
    public = [f"multiswag.{name}" for name in multiswag.__all__ if not name.startswith("_")]
    names = [*(name for name in public if name not in ATTRIBUTES), *ATTRIBUTES]
    return "\n\n".join(map(_directive, names))


def _directive(name: str) -> str:
    attributes = ATTRIBUTES.get(name, "").split()
    options = {
        "members": attributes,
        "inherited_members": attributes,
        "merge_init_into_class": name.rpartition(".")[2] not in MADE_BY_MULTISWAG,
        "show_root_full_path": name.startswith("multiswag."),
    }
    return f"::: {name}\n    options: {json.dumps(options)}"


# What is appended to each page.
PAGES = {
    "reference/settings.md": settings,
    "reference/commands.md": commands,
    "reference/python.md": python,
}
