"""Make names safe to print and to store, and distinct from others."""

from collections.abc import Container, Sequence

# Control characters, except tabs and new lines. A terminal would obey them.
_CONTROLS = {at: f"\\x{at:02x}" for at in (*range(9), *range(11, 32), *range(127, 160))}


def printable(text: str) -> str:
    """Spell out control characters, which a name from the user's data may hold."""
    return text.translate(_CONTROLS)


def escaped(text: str) -> str:
    """Escape the surrogates by which Python holds a file name's bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def free_names(names: Sequence[str], taken: Container[str], prefix: str) -> dict[str, str]:
    """Map each name to itself, with as many prefixes as it needs to clash with no other."""
    free = {}
    for name in names:
        free[name] = name
        while free[name] in taken or (free[name] != name and free[name] in names):
            free[name] = prefix + free[name]
    return free
