"""Take passwords, tokens and signatures out of messages and settings."""

import os
import re
from typing import Any

HIDDEN = "***"
# This variable names those of a job's variables that hold secrets.
SECRET_VARIABLES = "MULTISWAG_SECRETS"
# A shorter value is a switch or a number, and would be found all over a text.
SHORTEST_SECRET = 6

_LOGIN = re.compile(
    r"""
    (?<=[a-z0-9]{2}:/)(/?)      # A `Path` keeps only one slash of ://
    (?: [^\s/?:]*:[^\s/?]*@     # user:password@
      | [^\s/?:\[]*:(?!\d+\b|:)[^@\n]{0,200}@(?:[^\s/?]*@)?  # The same with a raw /, ? or space
    )
    | (?:(?<=http:/)|(?<=https:/))(/?)[^\s/?]+@  # token@. Other schemes name a user or a container
    """,
    re.VERBOSE | re.IGNORECASE,
)
# Libraries also quote a URL's path and query alone. Punctuation at the end is the sentence's.
# A search stops at the next URL, or a text of many URLs would take quadratic time.
_QUERY_START = r"(?i)(https?:/(?:(?!https?:/)[^\s?#])*\?|[?#](?=[\w%&.*-]+=))"
_QUERY_IN_TEXT = re.compile(_QUERY_START + r"""([^\s<>]+(?<![:,.;)\]}'"]))""")
_QUERY_TO_THE_END = re.compile(_QUERY_START + r"(.+)", re.DOTALL)
# These say which file is meant, or in what form. Any other parameter may be a secret.
_HARMLESS = re.compile(
    r"(dl|download|export|format|g?id|output|raw|ref|rev(ision)?|sheet|version(id)?)=[\w.-]*",
    re.IGNORECASE,
)
# These match a name in lower case, with _ between its words.
_SECRET_NAME = re.compile(
    r"""
    pass(word|wd|phrase) | secret | credential | authori[sz]ation | signature | api_?key
    | (?<![a-z]) (auth|bearer|cookies?|dsn|pass|pwd?|sas|sig|keys?|token) (?![a-z])
    | (key|token)$
    """,
    re.VERBOSE,
)
# A tokenizer's tokens, and the keys of a batch or a checkpoint.
_HARMLESS_NAME = re.compile(
    r"(bos|eos|pad|unk|sep|cls|mask)_token|(label|target|input|image|text|state|sort|metric)_keys?"
)
# As in a connection string, or a program's arguments.
_SECRET_IN_VALUE = re.compile(
    r"(?<![^\s;])([\w-]{0,30}(?:password|pwd|secret|key|token)=)[^\s;]+", re.IGNORECASE
)
# A table's names say less than a setting's, so a cell's own look counts too.
_PASSWORD_NAME = re.compile(
    r"(?!(has|is|forgot|needs|uses)[\W_]).*(pass(word|wd|phrase)|pwd)[\W\d]*(\(.*\))?",
    re.IGNORECASE,
)
# `region_key` is a database's key, and `api_key` is not.
_DATABASE_KEY = re.compile(r"(?!.*(api|access|auth|licen[cs]e|private|secret)).*key", re.IGNORECASE)
_CREDENTIAL_IN_VALUE = re.compile(
    r"(pass(word|wd)|pwd|secret|(api|access|account)_?(key|token)"
    r"|[?&](x-\w{1,9}-)?(key|sig|signature|token))=[^\s;&]",
    re.IGNORECASE,
)
_LOOKS_RANDOM = re.compile(r"\d[A-Za-z]\S{4}|\S{4}\d[A-Za-z]|[A-Za-z0-9]{16}")
_ANSWER = re.compile(r"true|false|yes|no|none|null|n/?a|[01]\.0|.?", re.IGNORECASE)
_SHORT_WORDS = re.compile(r"[A-Za-z0-9 -]{1,10}")
_REDACTED = re.compile(r"://(\*{3}@|(?:(?!://).)*[?&#]\*{3})|=\*{3}")


def redacted(text: str) -> str:
    """Replace the login and the query of each URL in `text`, and a job's secrets, with `***`."""
    names = os.environ.get(SECRET_VARIABLES, "").split()
    # Output arrives line by line, and a key may have several.
    values = (line.strip() for name in names for line in os.environ.get(name, "").splitlines())
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN) if len(value) >= SHORTEST_SECRET else text
    return _QUERY_IN_TEXT.sub(_without_values, _without_login(text))


def _without_login(text: str) -> str:
    return _LOGIN.sub(rf"\1\2{HIDDEN}@", text)


def _without_values(query: re.Match[str]) -> str:
    parts = query[2].split("&")
    kept = list(filter(_HARMLESS.fullmatch, parts))
    return query[1] + "&".join(kept if kept == parts else [*kept, HIDDEN])


def redacted_settings(value: Any, hides: bool = False) -> Any:
    """Copy settings without the secrets in their URLs, or under names such as `api_key`."""
    if isinstance(value, dict):
        return {
            name: redacted_settings(one, hides or is_secret(str(name)))
            for name, one in value.items()
        }
    if isinstance(value, list):
        flags = [str(one).startswith("--") and is_secret(one) for one in ["", *value]]
        return [redacted_settings(one, hides or flags[at]) for at, one in enumerate(value)]
    # A small number under such a name is a size or a switch, as in `dims_per_token`.
    if hides and (isinstance(value, str) or (isinstance(value, int) and value > 9999)):
        return HIDDEN if value else value
    if isinstance(value, str) and "://" in value:
        value = _QUERY_TO_THE_END.sub(_without_values, _without_login(value))
    return _SECRET_IN_VALUE.sub(rf"\1{HIDDEN}", value) if isinstance(value, str) else value


def is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    return bool(_SECRET_NAME.search(_HARMLESS_NAME.sub("", words)))


def is_credential(column: str, cell: str) -> bool:
    """Whether a table's cell is plainly a password or a key, or holds one."""
    if _CREDENTIAL_IN_VALUE.search(cell) or _LOGIN.search(cell):
        return True
    if _PASSWORD_NAME.fullmatch(column):
        return not _ANSWER.fullmatch(cell)
    is_named = is_secret(column) and not _DATABASE_KEY.fullmatch(column)
    return is_named and bool(_LOOKS_RANDOM.search(cell))


def may_be_credential(column: str, cell: str) -> bool:
    """Whether a cell would be hidden if it were a setting, and is not plainly harmless.

    A password may be a short word, and a key or a token is not.
    """
    is_short = _SHORT_WORDS.fullmatch(cell) and not re.search("(?i)pass|pw|secret", column)
    is_harmless = is_short or _ANSWER.fullmatch(cell)
    return not is_harmless and redacted_settings({column: cell}) != {column: cell}


def was_redacted(value: Any) -> bool:
    """Whether a setting lost a secret to `redacted_settings`."""
    if isinstance(value, dict | list):
        return any(map(was_redacted, value.values() if isinstance(value, dict) else value))
    return value == HIDDEN or bool(_REDACTED.search(str(value)))
