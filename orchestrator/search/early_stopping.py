"""Early stopping of trials by asynchronous successive halving (ASHA; Li et al., 2020)."""

from collections import defaultdict
from statistics import median

from orchestrator.store.searches import TrialRecord

# A trial is never stopped if its NLL is within this share of the best, plus this many nats.
MARGIN_SHARE, MARGIN_NATS = 0.05, 0.01


class ASHAWithMargin:
    """ASHA with a reduction factor of 2, which spares trials that are close to the best.

    Plain ASHA stops half of the trials at each rung, however small the difference between them.
    `records` are the trials of earlier commands, with which new ones are compared too.
    """

    def __init__(self, records: list[TrialRecord]) -> None:
        self._nlls: dict[int, list[float]] = defaultdict(list)
        for record in records:
            if record.status != "diverged":
                for rung, nll in record.rungs.items():
                    self._nlls[rung].append(nll)

    def should_stop(self, rung: int, nll: float) -> bool:
        """Record a trial's NLL at a rung, and compare it with those that arrived before."""
        earlier = self._nlls[rung]
        behind = bool(earlier) and nll > median(earlier)
        earlier.append(nll)
        best = min(earlier)
        return behind and nll > best + MARGIN_SHARE * abs(best) + MARGIN_NATS
