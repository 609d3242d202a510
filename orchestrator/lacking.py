"""Say which machine of a cluster lacks what a job needs, and how to pass it."""

import re
import socket
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from members.errors import MultiswagError
from members.sent import in_submitted_job
from members.usercode import one_line, own_lines

# What an error's text shows to be lacking, and the remedy.
_SIGNS = {
    r"No module named '(\w+)": "lacks the module {}: install its package there, or pass --pip",
    r"Unable to locate credentials|Partial credentials": (
        "has no credentials for S3: pass --env AWS_ACCESS_KEY_ID --env AWS_SECRET_ACCESS_KEY"
    ),
    r"GatedRepoError|RepositoryNotFoundError": (
        "cannot see that model: if it is private or gated, pass --env HF_TOKEN"
    ),
}
_NAMED = ". The machine "


@contextmanager
def naming_lacks(who: str) -> Iterator[None]:
    """In a submitted job, add to an error what this machine lacks, if that is its cause."""
    try:
        yield
    except Exception as error:
        if not in_submitted_job() or _NAMED in str(error) or not (lack := _lack(error)):
            raise
        if isinstance(error, MultiswagError):
            error.args = (f"{error}{_NAMED}{lack}",)
            raise
        plain = MultiswagError(f"{who} failed with {one_line(error)}{_NAMED}{lack}")
        plain.add_note(traceback.format_exc())
        raise plain from error


def _lack(error: BaseException | None) -> str:
    chain: list[BaseException] = []
    while error and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    text = "\n".join(f"{type(one).__name__}: {one}" for one in chain)
    # Ray gives the address of a worker that failed before any of our code ran.
    remote = re.search(r"\bip=([\d.]+)", text)
    machine = remote[1] if remote else socket.gethostname()
    for sign, remedy in _SIGNS.items():
        if found := re.search(sign, text):
            return f"{machine} {remedy.format(*found.groups())}"
    for one in filter(own_lines, chain):
        if isinstance(one, FileNotFoundError):
            return f"{machine} lacks that file: put it there, or in a folder given as data.root"
        last = traceback.extract_tb(one.__traceback__)[-1].filename
        if isinstance(one, KeyError) and last.endswith(("<frozen os>", "/os.py")):
            return f"{machine} lacks that variable: pass --env {one.args[0]}"
    return ""
