"""Users' own Python files and modules."""

from members.usercode.running import Code, check_params, one_line, own_lines, shipped
from members.usercode.sources import (
    Sources,
    fingerprint,
    is_user_defined,
    same_program,
    split_module,
    split_reference,
)

__all__ = [
    "Code",
    "Sources",
    "check_params",
    "fingerprint",
    "is_user_defined",
    "one_line",
    "own_lines",
    "same_program",
    "shipped",
    "split_module",
    "split_reference",
]
