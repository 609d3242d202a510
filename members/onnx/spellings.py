"""Patterns for every spelling of a name. ONNX cannot normalise text, but can fail on these."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, reduce

from members.onnx.graph import Value

SPACE = r"[\s\v\x1c-\x1f\x85\pZ]"
# A regular expression has a limit on its size, so each holds at most this many names.
NAMES_PER_PATTERN = 200


def is_any_of(cells: Value, patterns: Iterable[str]) -> Value:
    """Mask the cells that match one of the patterns, with any spaces around them."""
    each = sorted(set(patterns))
    joined = (
        f"{SPACE}*(?:{'|'.join(each[at : at + NAMES_PER_PATTERN])}){SPACE}*"
        for at in range(0, max(len(each), 1), NAMES_PER_PATTERN)
    )
    matches = (cells.op("RegexFullMatch", pattern=pattern) for pattern in joined)
    return reduce(lambda first, second: first.op("Or", second), matches)


def pattern_of(name: str, any_case: bool) -> str:
    """Match the name with any spaces and in any Unicode form, 7 as 7.0, and a day at midnight."""
    words = ("".join(map(_forms, _pieces().findall(word))) for word in name.split())
    ending = ""
    if re.fullmatch(r"-?\d+", name):
        ending = r"(?:\.0+)?"
    elif re.fullmatch(r"\d{4}-\d\d-\d\d", name):
        ending = f"(?:{SPACE}+00:00:00)?"
    return f"(?{'i' * any_case}:{f'{SPACE}+'.join(words)}{ending})"


def _forms(piece: str) -> str:
    forms = {piece, unicodedata.normalize("NFD", piece), *_other_characters().get(piece, ())}
    return f"(?:{'|'.join(map(re.escape, sorted(forms)))})" if len(forms) > 1 else re.escape(piece)


@cache
def _other_characters() -> dict[str, list[str]]:
    """Map a text to the characters that become it when normalised or folded, as ß becomes ss."""
    found = defaultdict(list)
    for character in map(chr, range(0x30000)):
        if (normal := unicodedata.normalize("NFC", character)) != character:
            found[normal].append(character)
        if len(folded := character.casefold()) > 1:
            found[folded].append(character)
    return dict(found)


@cache
def _pieces() -> re.Pattern[str]:
    longer = sorted((one for one in _other_characters() if len(one) > 1), key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, longer), "."]))
