"""The sets of rows that a model is scored on."""

from typing import NamedTuple


class Condition(NamedTuple):
    """A corruption and its severity; or, at severity 0, an uncorrupted split."""

    shift: str = "none"
    severity: int = 0

    def split(self, scored: str) -> str:
        """Return the split that its rows come from. Corruptions apply to the split `scored`."""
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
