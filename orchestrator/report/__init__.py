"""The HTML reports, and tables for the terminal."""

from orchestrator.report.page import write_report
from orchestrator.report.search_page import write_search_report

__all__ = ["write_report", "write_search_report"]
