"""Users' own Python files."""

from orchestrator.usercode.running import Code, one_line, seeded, shipped
from orchestrator.usercode.sources import Sources, same_program, split_reference

__all__ = ["Code", "Sources", "one_line", "same_program", "seeded", "shipped", "split_reference"]
