"""Write an experiment as a TOML file in which every key is explained."""

import ast
import inspect
from itertools import pairwise

import tomli_w

from orchestrator.settings.checking import Section
from orchestrator.settings.experiment import Experiment
from orchestrator.settings.tuning import Range


def commented_toml(experiment: Experiment) -> str:
    """Return the TOML text. Keys that are not set appear as comments with their defaults."""
    intro = "# Run with: multiswag run THIS_FILE --out RUN\n# A key in a comment has its default.\n"
    return "\n".join([intro, *_lines(experiment), ""])


def meanings(section: Section) -> dict[str, str]:
    """Read each field's docstring. Pydantic would do so on import, and slow every command."""
    (definition,) = ast.parse(inspect.getsource(type(section))).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): inspect.cleandoc(ast.literal_eval(after.value))
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _lines(section: Section) -> list[str]:
    lines, meaning = [], meanings(section)
    for key in type(section).model_fields:
        value = getattr(section, key)
        if isinstance(value, Section) and not isinstance(value, Range):
            lines += ["", f"[{key}]", *_lines(value)]
        else:
            comment = "" if key in section.model_fields_set and value is not None else "# "
            setting = f"{comment}{key} = {_inline(value)}"
            lines.append(f"{setting:<28}  # {meaning[key]}")
    return lines


def _inline(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, Range):
        return "{" + ", ".join(f"{key} = {_inline(item)}" for key, item in value) + "}"
    if isinstance(value, dict):
        pairs = (f"{_inline(key)} = {_inline(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").strip()
