"""What validation rows chose, in a run or a search, and corrections for picking the best."""

from typing import Any, NamedTuple

from members import files
from members.errors import DamagedError
from members.evaluation.calibration.cross_fitting import RowScores
from orchestrator.settings import Experiment
from orchestrator.settings.tuning import TABLES
from orchestrator.store.folder import Folder, identity

CHOICE_FILE = "choice.safetensors"
GAPS_FILE = "search-gaps.safetensors"


class StoredChoice(NamedTuple):
    """`tried` has each candidate with its validation NLL.

    The winner's validation scores are optimistic, since the same rows chose it. Adding `of_draws`
    to MultiSWAG's, or `of_means` to MultiSWA's, gives each row's score had only other folds chosen.
    """

    tried: list[dict[str, Any]]
    of_draws: RowScores | None = None
    of_means: RowScores | None = None


class SearchGap(NamedTuple):
    """What to add to a method's validation scores, because a search picked `settings` on them.

    `validation` is the digest of those rows.
    """

    method: str
    settings: dict[str, Any]
    validation: str
    scores: RowScores


def searchable_values(experiment: Experiment) -> dict[str, Any]:
    """Return the settings by the keys of `tune.space`, without the folders of the user's code."""
    flat = experiment.flat()
    params = {f"{key}.{name}": value for key in TABLES for name, value in flat[key].items()}
    return identity(experiment) | params


def read_gaps(folder: Folder) -> list[SearchGap]:
    try:
        groups, metadata = files.read(folder.path / GAPS_FILE, "set of gaps")
    except FileNotFoundError:
        return []
    except DamagedError as error:
        raise DamagedError(
            f"{error}; delete it, and repeat the command that made {folder.path}"
        ) from error
    return [
        SearchGap(**facts, scores=RowScores(**groups[str(at)]))
        for at, facts in enumerate(metadata["gaps"])
    ]


def gaps_for(run: Folder, source: Folder) -> list[SearchGap]:
    """Return the gaps in `source` that are for the run's validation rows and settings."""
    values = searchable_values(run.experiment)
    return [
        gap
        for gap in read_gaps(source)
        if gap.validation == run.record["data"]["digests"].get("validation")
        and all(values.get(key) == value for key, value in gap.settings.items())
    ]


def add_gaps(folder: Folder, gaps: list[SearchGap]) -> None:
    """Store gaps before the folder's earlier ones. Of two for the same case, the first is kept."""
    if not gaps:
        return
    facts: list[dict[str, Any]] = []
    groups = {}
    for gap in (*gaps, *read_gaps(folder)):
        case = gap._asdict()
        scores = case.pop("scores")
        if case not in facts:
            groups[str(len(facts))] = scores._asdict()
            facts.append(case)
    folder.write(folder.path / GAPS_FILE, files.encode("set of gaps", groups, {"gaps": facts}))
