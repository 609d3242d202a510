"""Users' own Python files and modules."""

from members.usercode.running import Code, one_line, seeded, shipped
from members.usercode.sources import (
    Sources,
    fingerprint,
    is_own,
    same_program,
    split_module,
    split_reference,
)

__all__ = [
    "Code",
    "Sources",
    "fingerprint",
    "is_own",
    "one_line",
    "same_program",
    "seeded",
    "shipped",
    "split_module",
    "split_reference",
]
