"""Upgrade a folder's `run.json` and a search's trial records, by filling in explicit values."""

from typing import Any

from members.data.preprocessing.names import escaped
from orchestrator.store.migrations.secrets import redacted_record

FORMAT = 10
RULES_SINCE_8 = (
    *("utf8_zip_names", "drop_rare_values", "interpret_dates"),
    *("examine_targets", "robust_targets", "remember_spellings"),
)
# The settings that a pilot chose for each network, until format 9.
PILOTED = {"tabular": ("epochs", "weight_decay"), "mlp": ("weight_decay",)}

Json = dict[str, Any]


def upgrade(record: Json) -> Json:
    """Return `run.json` in today's format. It is written back once a driver holds the folder."""
    if record["format"] == FORMAT:
        return record
    record = record if record["format"] == 9 else _to_format_9(record)
    return record | {
        "format": FORMAT,
        "rules": record.get("rules", {}) | {"stream_by_size": False},
        # A GPU drew other weights than a CPU, and the folder does not say which one scored it.
        "calibration": record.get("calibration", {}) | {"same_draws": False},
    }


def _to_format_9(record: Json) -> Json:
    found = record["format"]
    record = redacted_record(record)
    data = {"kind": "images", "task": "classification"} | record["data"]
    data["classes"] = list(map(escaped, data["classes"]))  # They may not have been UTF-8.
    is_table, is_run = data["kind"] == "table", record["kind"] == "run"
    # Format 8 marked the folders that were begun before it.
    before_8 = record.get("earlier_encoding", found < 8)
    # A run that was begun before format 7 lacks this setting.
    before_7 = is_run and "pooled_temperature" not in record["experiment"]["evaluate"]

    implied: Json = {"train": {"beta_nll": 0.0}, "evaluate": {"pooled_temperature": not before_7}}
    if is_table:
        implied["data"] = {"keep_outliers": True}
    if found < 8:
        implied["evaluate"]["class_conditional"] = False
    experiment, evaluated = (_with(record[key], implied) for key in ("experiment", "evaluated"))

    upgraded = {"id": "", "by_data": [], "starts": {}} | record
    upgraded.pop("earlier_encoding", None)
    upgraded |= {"data": data, "experiment": experiment, "evaluated": evaluated}
    upgraded["defaults"] = _defaults(upgraded)
    upgraded["rules"] = dict.fromkeys(RULES_SINCE_8, not before_8)
    upgraded["calibration"] = {
        "cross_fits": not before_7,
        "refits": not before_8,
        "tempers_export": not before_8,
    }
    upgraded["first_check"] = {
        # A table's held-out rows lacked extreme ones, and had rare categories.
        "held_out_may_change": is_table and found < 8,
        "other_cause": "an earlier multiswag misread it: see CHANGELOG.md" if found < 6 else "",
    }
    if not is_run:
        upgraded["multiswag_only"] = found < 7 or record.get("multiswag_only", False)
        upgraded.setdefault("first_validation", data["digests"]["validation"])
        piloted = PILOTED.get(experiment["model"]["name"], ()) if experiment else ()
        upgraded["piloted"] = {
            f"train.{key}": record["experiment"]["train"][key] for key in piloted
        }
        if outcome := record.get("outcome"):
            winner = {"settings": outcome["best"], "objective": None}
            upgraded["outcome"] = {"winners": {"multiswag": winner}} | outcome
    return upgraded


def _with(settings: Json | None, implied: Json) -> Json | None:
    return settings and settings | {name: implied[name] | settings[name] for name in implied}


def _defaults(record: Json) -> list[str]:
    """List the stored settings that may have been defaults, and that today's would differ from."""
    settings, is_table = record["experiment"], record["data"]["kind"] == "table"
    # Searches, and runs that were begun before format 4, did not list what a pilot chose.
    hides_pilot = len(record["data"]["shape"] or ()) == 1 and not record["by_data"]
    were_defaults = {
        "train.beta_nll": not settings["train"]["beta_nll"],
        "data.keep_outliers": settings["data"].get("keep_outliers"),
        "model.name": is_table and settings["model"]["name"] in ("mlp", "tabular"),
        "evaluate.class_conditional": record["kind"] == "run",
        "evaluate.pooled_temperature": record["kind"] == "run",
        "train.epochs": hides_pilot,
        "train.weight_decay": hides_pilot,
    }
    return sorted({*record["by_data"], *(key for key, was in were_defaults.items() if was)})


def upgrade_trial(trial: Json, search: Json) -> Json:
    """Return a trial's record in today's format. `search` is its search's upgraded `run.json`."""
    if trial.get("validation"):
        return trial
    # Until format 7, every trial was MultiSWAG's at one learning rate.
    if (lr := trial.get("lr")) and not trial.get("name"):
        trial = trial | {"name": f"swag-{float(lr)!r}", "label": f"lr {lr:g}"}
    scores = [
        {"method": "multiswag", "without_fold": []}
        | row
        | {"slice": {_dotted(key): value for key, value in row.get("slice", {}).items()}}
        for row in trial.get("scores", [])
    ]
    return trial | {"scores": scores, "validation": search.get("first_validation", "")}


def _dotted(key: str) -> str:
    return key if "." in key else f"swag.{key}"


def unlisted_candidates(trials: list[Any]) -> list[Json]:
    """Return the candidates of a search from before format 7, which had no list of them."""
    return [{"swag.lr": one.lr} for one in trials if one.lr and one.name == f"swag-{one.lr!r}"]
