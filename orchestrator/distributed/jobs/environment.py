"""What `--env` and `--pip` add to a job's processes, through Ray's runtime environment."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from packaging.requirements import InvalidRequirement, Requirement

from members.errors import InputError
from members.redaction import SECRET_VARIABLES, is_secret, redacted

# Ray sets these for each process itself.
_RAYS_OWN = ("RAY_ADDRESS", "RAY_JOB_ID", "RAY_AUTH_TOKEN", "CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Environment:
    variables: dict[str, str] = field(repr=False)
    packages: Sequence[str]

    @classmethod
    def parsed(cls, env: Sequence[str], pip: Sequence[str]) -> Self:
        return cls(dict(map(_variable, env)), list(map(_package, pip)))

    def for_ray(self) -> dict[str, Any]:
        hidden = " ".join(filter(is_secret, self.variables))
        variables = self.variables | ({SECRET_VARIABLES: hidden} if hidden else {})
        return {"env_vars": variables} | ({"pip": list(self.packages)} if self.packages else {})

    def options(self) -> list[str]:
        """Return the options that pass the same again. They hold no variable's value."""
        pairs = [("--env", name) for name in self.variables]
        pairs += [("--pip", redacted(one)) for one in self.packages]
        return [word for pair in pairs for word in pair]


def _variable(given: str) -> tuple[str, str]:
    """No message here repeats the option, which may be a secret that was put in a name's place."""
    name, has_value, value = given.partition("=")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise InputError("--env takes NAME or NAME=VALUE, and a name has letters, digits and _")
    if name in _RAYS_OWN:
        raise InputError(f"--env: Ray sets {name} itself")
    if not has_value and name not in os.environ:
        shown = name if re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)*", name) else "that variable"
        raise InputError(f"--env: {shown} is not set on this machine; set it, or give NAME=VALUE")
    value = value if has_value else os.environ[name]
    if re.search(r"[\ud800-\udfff]", value):
        raise InputError(f"--env: the value of {name} is not UTF-8 text")
    if is_secret(name) and re.search(r"\$\{[A-Z0-9_]+\}", value):
        raise InputError(f"--env: Ray would take the ${{…}} in the value of {name} for a variable")
    return name, value


def _package(given: str) -> str:
    try:
        return str(Requirement(given))
    except InvalidRequirement:
        raise InputError(
            f"--pip takes one package, such as timm or 'timm==1.0.9'; got {given!r:.200}"
        ) from None
