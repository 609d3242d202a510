"""The report of a study: its CSV files, page, figures and tables, and its summary."""

from orchestrator.report.study.page import write_study_report
from orchestrator.report.study.terminal import print_study

__all__ = ["print_study", "write_study_report"]
