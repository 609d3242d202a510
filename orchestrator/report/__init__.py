"""What people read: the page, and tables for the terminal."""

from orchestrator.report.page import write_report

__all__ = ["write_report"]
