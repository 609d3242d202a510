"""Check that a worker's installed modules are the driver's, since they are not sent to it."""

import socket

from members.errors import InputError
from members.usercode import Code
from orchestrator.planning.plan import Plan
from orchestrator.store.folder import TRAINING_CODE

# Each function is compared once, since calling it may change the values that it names.
_checked: set[tuple[str, str]] = set()


def check_installed_code(plan: Plan) -> None:
    if plan.function and _is_unchecked(plan.function.code):
        _compare(plan.function.code, plan, TRAINING_CODE)
    if plan.network.code and _is_unchecked(plan.network.code):
        plan.new_network()  # The driver had built one when it described the function.
        _compare(plan.network.code, plan, "")


def _is_unchecked(code: Code) -> bool:
    return not code.sources and (code.path, code.function) not in _checked


def _compare(code: Code, plan: Plan, prefix: str) -> None:
    for name, text in code.content().items():
        if plan.sources[prefix + name] != text:
            raise InputError(
                f"{name}, or a value that it names, differs between the driver and a worker on "
                f"{socket.gethostname()}: install the same version on every node and restart the "
                "driver, or name its file as file.py:function"
            )
    _checked.add((code.path, code.function))
