"""List a run's figures, and render them. Matplotlib is imported only once one is drawn."""

import base64
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING

from members.data.shifts import SHIFTS
from orchestrator.conditions import CLEAN, SECOND_TEST
from orchestrator.report.results import RunResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figures_of(run: RunResults) -> Iterator[tuple[str, "Figure | None"]]:
    """Draw each figure in turn, and yield it with its name. One that has no data is None."""
    from orchestrator.report.figures import calibration, curves, ranks, surfaces

    analysis = run.analysis
    for shift in (CLEAN.shift, *SHIFTS, SECOND_TEST.shift):
        yield f"nll-by-size-{shift}", curves.nll_by_size(analysis, shift)
    if not analysis["methods"]:
        return
    yield "verdict", ranks.opening(run)
    yield "differences", ranks.differences(run)
    yield "nll-by-cost", curves.nll_by_cost(analysis, run.table)
    yield "nll-by-draws", curves.nll_by_draws(analysis)
    yield "branchout-sweep", curves.sweep(analysis)
    yield "training", curves.training(analysis)
    for name, bins in (("reliability", "bins"), ("reliability-log", "log_bins")):
        yield name, None if run.is_regression else calibration.reliability(analysis, bins)
    yield "coverage", calibration.coverage(analysis) if run.is_regression else None
    yield "risk", calibration.risk(analysis, "RMSE" if run.is_regression else "Error rate")
    yield "band", calibration.band(analysis, next(iter(run.experiment.data.targets), None))
    for name in ("swa", "principal"):
        yield f"surface-{name}", surfaces.surface(analysis, name)


def rendered(figure: "Figure", kind: str) -> bytes:
    """Render as "svg" or "pdf", without dates or random ids, so that the bytes are reproducible."""
    from matplotlib import rc_context

    file, date = io.BytesIO(), "Date" if kind == "svg" else "CreationDate"
    if layout := figure.get_layout_engine():  # Otherwise saving would draw the figure twice.
        layout.execute(figure)
        figure.set_layout_engine(None)
    # Many publishers refuse the Type 3 fonts that a PDF has by default, so it gets TrueType.
    with rc_context({"svg.hashsalt": "multiswag", "pdf.fonttype": 42}):
        figure.savefig(file, format=kind, metadata={date: None})
    return file.getvalue()


def data_uri(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
