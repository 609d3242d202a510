"""The stages of a run. Each setting declares the first stage that it changes.

Resuming, reuse, searching and comparing all follow from that declaration.
"""

from dataclasses import dataclass
from enum import Enum, auto


class Stage(Enum):
    # Where and how fast the work is done. These settings change no result.
    NONE = auto()
    # Which files are read, and how. Digests of their content tell whether that changed anything.
    INPUTS = auto()
    # Which rows train and validate, and how they are prepared.
    SPLITS = auto()
    TEST_SPLIT = auto()
    PRETRAINING = auto()
    # Every phase after pretraining. The next seven stages change only some of those phases.
    LATER_PHASES = auto()
    OPTIMIZER = auto()
    CONSTANT_LR = auto()
    SWAG = auto()
    CYCLIC = auto()
    SAMPLER = auto()
    DROPOUT = auto()
    VARIATIONAL = auto()
    # The weights that are drawn from a trained member.
    DRAWS = auto()
    # The inputs that those draws predict.
    PREDICTIONS = auto()
    # The scores that are computed from stored predictions.
    SCORES = auto()
    # What else is reported, without changing a score.
    REPORT = auto()
    # What each trial of a search stores.
    TRIALS = auto()
    # Which trials run, and which one wins.
    SEARCH = auto()


# Stages that matter only to the methods whose phase names them.
OPTIONAL_STAGES = frozenset({Stage.CYCLIC, Stage.SAMPLER, Stage.DROPOUT, Stage.VARIATIONAL})


@dataclass(frozen=True)
class Changes:
    """Annotates a setting with its stage. `searched` says that `[tune]` chooses its value."""

    stage: Stage
    searched: bool = False
