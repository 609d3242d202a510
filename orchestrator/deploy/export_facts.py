"""Work out all that an export takes from the data. A run does so at its end, and stores it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from members.deploy.bundle import Bundle
from members.errors import DivergedError
from orchestrator.actor.worker import Place, Send, Task, Worker
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.coordinator.retries import LostTooOften
from orchestrator.coordinator.session import Session
from orchestrator.deploy.export_calibration import Calibrator, lacks_targets
from orchestrator.deploy.held_code import outline_of
from orchestrator.methods import METHODS, default_method
from orchestrator.planning.plan import Plan
from orchestrator.planning.probing import first_rows
from orchestrator.planning.refits import refits_of
from orchestrator.store.exports import ExportFacts, MethodFacts, NotStored, read_facts, write_facts
from orchestrator.store.runs import Analysis, RunFolder


def facts_of(
    plan: Plan,
    worker: Worker,
    members: list[int],
    methods: Mapping[str, bool],
    is_scored: bool = True,
) -> ExportFacts:
    """Describe and calibrate the `methods`, each with whether its export may add a temperature.

    `is_scored` says that the run has stored their predictions. Otherwise they are made here.
    """
    data, form = worker.data, worker.data.exported_preprocessing
    run = StoredPredictions(plan, data, RunFolder(worker.storage.path), members)
    calibrator, network = Calibrator(run, worker), replace(plan.network, code=None)
    bundle = Bundle(network, form, data.likelihood, [], {}, [])

    def of_method(name: str, may_temper: bool) -> MethodFacts:
        held = calibrator.held_out(name, is_scored)
        plain = calibrator.calibrated(bundle, name, held).fitted_entries()
        tempered = plain if may_temper else None
        if may_temper and (other := held.tempered_if_needed()) is not held:
            tempered = calibrator.calibrated(bundle, name, other).fitted_entries()
        inspected = plan.inspected.get(METHODS[name].phase)
        return MethodFacts(plan.draws(name), inspected, plain, tempered)

    is_held = plan.network.code and plan.network.code.held
    return ExportFacts(
        *replace(bundle, reference=calibrator.input_reference()).to_json(),
        outline_of(first_rows(data, 2)[0]) if is_held else None,
        {name: of_method(name, may_temper) for name, may_temper in methods.items()},
    )


async def store_facts(
    session: Session, folder: RunFolder, plan: Plan, members: list[int], analysis: Analysis
) -> None:
    """Store the facts of an evaluated run's methods, unless they are up to date."""
    data, names = session.context.data, plan.experiment.ensemble.methods
    lacks_refits = not folder.calibration.refits and refits_of(plan, data)  # An export trains them.
    if lacks_refits or not (plan.portable and folder.calibration.same_draws):
        return
    unnamed = default_method(names), analysis["choice"] and analysis["choice"]["method"]
    methods = {name: name in unnamed and folder.calibration.tempers_export for name in names}
    with suppress(NotStored):
        read_facts(folder, folder.experiment, members, methods)
        return
    try:
        facts = await session.run(_Calibrate(plan, members, methods, lacks_targets(data)))
    except (DivergedError, LostTooOften) as error:
        session.display.note(f"An export of this run will need its data: {error}")
    else:
        write_facts(folder, facts, members)


@dataclass(frozen=True)
class _Calibrate(Task[ExportFacts]):
    plan: Plan
    members: list[int]
    methods: Mapping[str, bool]
    runs_network: bool

    MEMORY_SETTINGS = "resources.workers"

    @property
    def label(self) -> str:
        return "the calibration for export"

    @property
    def place(self) -> Place:
        return Place.WORKER if self.runs_network else Place.ANYWHERE

    def run(self, worker: Worker, send: Send) -> ExportFacts:
        worker.release()
        return facts_of(self.plan, worker, self.members, self.methods)
