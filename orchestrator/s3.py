"""The S3 client: s3fs, with every request repeated until the store answers it."""

import hashlib
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import aiohttp
import s3fs
from aiobotocore.config import AioConfig
from botocore import exceptions
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync_wrapper

from orchestrator import outages

# Data that the store has not acknowledged in this time ends its connection.
UNACKNOWLEDGED_SECONDS = 10
_BROKEN = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    ResponseParserError,
    aiohttp.ClientError,
    TimeoutError,
)
# Statuses and codes that ask for another try. The other server errors do too, except `_LASTING`.
_PASSING = {408, 429, "RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}
_PASSING |= {"SlowDown", "Throttling", "InternalError", "ConditionalRequestConflict"}
_LASTING = {501, 505, 507}  # Not implemented, and a full disk.

T = TypeVar("T")


class WaitingS3(s3fs.S3FileSystem):
    # The libraries' own tries are off, since their pauses grow and they hide a repeated request.
    retries = 1

    def _prepare_config_kwargs(self) -> dict[str, Any]:
        ours: dict[str, Any] = {"retries": {"total_max_attempts": 1}}
        with suppress(exceptions.ParamValidationError):  # An old aiobotocore.
            ours["connector_args"] = AioConfig({"socket_factory": _socket}).connector_args
        return ours | super()._prepare_config_kwargs()

    async def _answer(self, request: Callable[[], Awaitable[T]], written: str = "") -> T:
        client = await self.set_session()
        store = outages.store_at(client.meta.endpoint_url, _is_outage)
        return await store.answer(request, partial(outages.may_write, written))

    async def _call_s3(self, method: str, *defaults: Any, **options: Any) -> Any:
        send = partial(super()._call_s3, method, *defaults, **options)
        is_read = method.startswith(("get_", "head_", "list_"))
        path = f"{options.get('Bucket')}/{options.get('Key')}"
        try:
            response = await self._answer(send, "" if is_read else path)
        except OSError as error:
            status, code = _reply(error)
            if status == 412 and "IfNoneMatch" in options:  # s3fs knows only AWS's wording.
                raise FileExistsError(path) from error
            if code == "NoSuchUpload" and method == "complete_multipart_upload":
                # An earlier try may have completed it, and lost its answer.
                with suppress(FileNotFoundError):
                    found = await self._info(path, refresh=True)
                    if found.get("ETag", "").strip('"') == _etag(options["MultipartUpload"]):
                        return found
            raise
        if method == "get_object":
            response["Body"] = _ResumingBody(self, send, response, options.get("Range"))
        return response

    call_s3 = sync_wrapper(_call_s3)  # The inherited one is bound to the inherited `_call_s3`.

    async def _lsdir(self, *arguments: Any, **options: Any) -> Any:
        """Older releases of s3fs list without `_call_s3`."""
        listing = partial(super()._lsdir, *arguments, **options)
        return await (listing() if hasattr(self, "_list_pages") else self._answer(listing))

    async def _isfile(self, path: str) -> bool:
        """fsspec takes any error for a missing file."""
        try:
            return bool((await self._info(path))["type"] == "file")
        except FileNotFoundError:
            return False


class _ResumingBody:
    """An object's bytes. If their connection breaks, the rest is asked for again."""

    def __init__(
        self, fs: WaitingS3, send: Callable[..., Any], response: dict[str, Any], span: str | None
    ) -> None:
        self._fs, self._send = fs, send
        self._body, self._etag = response["Body"], response.get("ETag")
        self._first, _, self._last = (span or "0-").removeprefix("bytes=").partition("-")
        self._count = 0

    async def read(self, size: int | None = None) -> bytes:
        return await self._fs._answer(partial(self._read, size))

    async def _read(self, size: int | None) -> bytes:
        if self._body is None:
            rest = f"bytes={int(self._first) + self._count}-{self._last}"
            # Two versions of an object must never be joined.
            response = await self._send(
                **({"Range": rest, "IfMatch": self._etag} if self._count else {})
            )
            self._body, self._etag = response["Body"], response.get("ETag")
        try:
            chunk: bytes = await self._body.read(size)
        except BaseException:
            self.close()
            raise
        self._count += len(chunk)
        return chunk

    def close(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None


def _reply(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status and the code with which the store refused, or else 0 and ""."""
    cause = error if isinstance(error, exceptions.ClientError) else error.__cause__
    reply = cause.response if isinstance(cause, exceptions.ClientError) else {}
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, reply.get("Error", {}).get("Code", "")


def _is_outage(error: Exception) -> bool:
    status, code = _reply(error)
    if not status:
        return isinstance(error, _BROKEN)
    return bool({status, code} & _PASSING) or (status >= 500 and status not in _LASTING)


def _etag(upload: dict[str, Any]) -> str:
    """Return the tag that S3 gives to the object that is made of these parts."""
    digests = [bytes.fromhex(part["ETag"].strip('"')) for part in upload["Parts"]]
    return f"{hashlib.md5(b''.join(digests), usedforsecurity=False).hexdigest()}-{len(digests)}"


def _socket(address: tuple[Any, ...]) -> socket.socket:
    """Make a socket that gives up on dropped packets, where the system allows it.

    No timeout of the client covers sending. Linux would also keep sending an abandoned request,
    which could arrive minutes later and undo a newer write.
    """
    made = socket.socket(*address[:3])
    with suppress(AttributeError, OSError):
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNACKNOWLEDGED_SECONDS)
    return made
