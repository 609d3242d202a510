"""A study's tables, figures and page, from its folder alone."""

import pandas as pd

from orchestrator.output_tables import escape_formulas
from orchestrator.store.studies import StudyFolder


def write_study_report(folder: StudyFolder) -> pd.DataFrame:
    """Write the study's files, and return the rows of `study.csv`."""
    table = pd.concat(
        pd.DataFrame({**run.cell, "seed": run.seed, **one.read_results()[0]})
        for run in folder.record.runs
        if not run.error
        for one in folder.folders_of(run)
    )
    folder.write("study.csv", escape_formulas(table)[0].to_csv(index=False).encode())
    return table


def print_study(folder: StudyFolder) -> None:
    print(f"{len(folder.record.runs)} runs")
