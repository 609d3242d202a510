"""Summarise a run's predictions in two passes over the rows.

A tempered probability and the size of a conformal set need every class, which a summary lacks. So a
first pass, over the validation rows, fits the temperatures and thresholds that the second applies.
"""

from members.errors import DivergedError
from orchestrator.analysis.curves import yardstick
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.analysis.summarised import SummarisedPredictions
from orchestrator.coordinator.active_members import ActiveMembers
from orchestrator.coordinator.flows import together
from orchestrator.data import Dataset
from orchestrator.evaluator.evaluator import Evaluator
from orchestrator.methods import METHODS
from orchestrator.planning.plan import Plan
from orchestrator.store.runs import RunFolder


async def store_summaries(
    plan: Plan, data: Dataset, folder: RunFolder, evaluator: Evaluator, members: ActiveMembers
) -> None:
    """Store what is missing. If a member diverges, the run starts over without it, if it may."""
    while True:
        await evaluator.refit(plan)
        run = StoredPredictions(plan, data, folder, members.remaining)
        try:
            await together(_store(run, evaluator, name) for name in plan.scored)
            return
        except DivergedError as error:
            evaluator.leave_out(error.member, error)


async def _store(run: StoredPredictions, evaluator: Evaluator, name: str) -> None:
    source = run.source
    assert isinstance(source, SummarisedPredictions)
    analysed = [*run.methods, *filter(None, [yardstick(run)])]
    tempered = next((one for one in analysed if METHODS[one].tempers == name), None)
    request = source.calibrating_request(name, tempers=bool(tempered))
    if request.conditions:
        await evaluator.store_summaries(run.plan, request, "calibrating")
    limits = {
        method == tempered: run.calibrating(method).calibration.limit
        for method in run.methods
        if METHODS[method].stored_as == name
    }
    temperatures = run.temperatures(tempered) if tempered else []
    request = source.scoring_request(name, temperatures, limits)
    await evaluator.store_summaries(run.plan, request, "scoring")
