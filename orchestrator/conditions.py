"""The sets of rows that a model is scored on."""

from typing import NamedTuple


class Condition(NamedTuple):
    """A corruption of the test rows; or, at severity 0, a split as it is."""

    shift: str = "none"
    severity: int = 0

    def split(self, scored: str) -> str:
        """The split that its rows come from, when `scored` is the one that is corrupted."""
        return self.shift if self in (VALIDATION, SECOND_TEST, OOD) else scored


CLEAN = Condition()
VALIDATION = Condition("validation")
SECOND_TEST = Condition("second_test")
OOD = Condition("ood")
# Stands for the mean over every corruption and severity.
ALL_SHIFTS = Condition("all_shifts")


def conditions(shifts: list[str], severities: list[int]) -> list[Condition]:
    """Clean data, then each shift at each severity."""
    return [CLEAN, *(Condition(shift, n) for shift in shifts for n in sorted(severities))]
