"""The service's limits and its token."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from members.errors import InputError

TOKEN_VARIABLE = "MULTISWAG_TOKEN"
# The time that a client has to send its body, and that the service has to finish after SIGTERM.
BODY_SECONDS, DRAIN_SECONDS = 30, 120


@dataclass(frozen=True)
class Options:
    """The limits on a body and on the requests in progress, and the SHA-256 of any token."""

    body_bytes: int = 8_000_000
    queue: int = 256
    token_digest: bytes | None = None


def token_digest(file: Path | None = None) -> bytes | None:
    """Read the token from the file, or else from the environment. None means that none is set."""
    if file is None and TOKEN_VARIABLE not in os.environ:
        return None
    token = os.fsencode(os.environ[TOKEN_VARIABLE]) if file is None else file.read_bytes()
    if not re.fullmatch(rb"[!-~]+", token := token.strip()):
        raise InputError(
            f"{file or TOKEN_VARIABLE} must hold one token, of ASCII characters without spaces"
        )
    return hashlib.sha256(token).digest()
