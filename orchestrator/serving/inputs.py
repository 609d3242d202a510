"""Turn a request's body into encoded rows, or say what is wrong with it."""

import base64
import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from pydantic_core import from_json, to_json

from members.data.preprocessing.columns import Unseen
from members.data.preprocessing.formats import InputFormat
from members.data.preprocessing.images import ImageFormat
from members.data.preprocessing.tables import TableFormat
from members.deploy.bundle import Bundle
from members.deploy.predictor import CHUNK_ROWS, chunk_rows
from members.errors import InputError, error_context

# A request for texts is small up to this many tokens.
SMALL_TOKENS = 64
# A form may have one ignored field for each file that it could hold, and this many more.
MOST_FIELDS = 32
# In one image, and in all of a request's.
MOST_PIXELS, REQUEST_PIXELS = 50_000_000, 200_000_000
# Pillow's other decoders are seldom needed, and some start programs.
IMAGE_TYPES = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF")


class TooLargeError(InputError):
    """A request is past one of the service's limits."""


class TooManyError(TooLargeError):
    """A request has too many items."""


class EncodedRequest(NamedTuple):
    """A request's encoded rows, each row's identifiers, and notes on unusual values."""

    encoded: NDArray[Any]
    kept: Sequence[Sequence[Any]]
    notes: list[str]


class Reader(ABC):
    """Reads the requests for one predictor, of up to `most_rows` inputs each."""

    # The name of the list in a JSON body.
    key: ClassVar[str]
    # The most inputs that are predicted together, and that any predictor takes in a request.
    batch_rows: ClassVar[int] = 64
    most_inputs: ClassVar[int] = CHUNK_ROWS
    # A request is small up to this many inputs.
    small_inputs: ClassVar[int] = 16
    # Whether a short body is read by a library that releases Python's lock, so a thread will do.
    suits_threads: ClassVar[bool] = True

    def __init__(self, form: InputFormat, most_rows: int) -> None:
        self.form, self.most_rows = form, min(most_rows, self.most_inputs)
        self.identifiers = form.identifiers if isinstance(form, TableFormat) else ()

    @abstractmethod
    def read(self, body: bytes) -> EncodedRequest:
        """Encode a JSON body. Raise `InputError` for a bad one."""

    def read_quickly(self, body: bytes) -> EncodedRequest | None:
        """Like `read`, but return None unless it is quick enough for the event loop."""
        return None

    def example(self) -> dict[str, list[Any]]:
        """Return a request that the predictor accepts."""
        return {self.key: [self.form.example()]}

    def encoded_example(self) -> torch.Tensor:
        return torch.from_numpy(self.read(to_json(self.example())).encoded)

    def is_small(self, encoded: NDArray[Any]) -> bool:
        """Whether a request is so little work that it should pass the large ones."""
        return len(encoded) <= self.small_inputs

    def other_bodies(self) -> dict[str, Any]:
        """Describe for OpenAPI the bodies that it takes beside JSON, by their media types."""
        return {}

    def _items(self, body: bytes) -> list[Any]:
        wanted = f'the body must be JSON in UTF-8, as {{"{self.key}": [...]}}'
        try:
            items = from_json(body.decode("utf-8-sig"))
        except ValueError as error:
            raise InputError(f"{wanted} ({error})") from None
        if isinstance(items, dict):
            items = items.get(self.key, items.get("rows"))
        if not isinstance(items, list) or not items:
            raise InputError(f"{wanted}, with one item or more")
        if len(items) > self.most_rows:
            raise TooManyError(
                f"a request holds at most {self.most_rows:,} {self.key}; got {len(items):,}"
            )
        return items


class TableReader(Reader):
    key, batch_rows, suits_threads = "rows", 2048, False
    form: TableFormat

    def read(self, body: bytes) -> EncodedRequest:
        rows, index = self._rows(body)
        if few := self.form.encode_few(rows, index):
            return self._request(rows, *few)
        frame = pd.DataFrame(rows, index, self.form.names, object)
        (encoded,), unseen = self.form.chunks(frame, len(frame))
        return self._request(rows, encoded, unseen)

    def read_quickly(self, body: bytes) -> EncodedRequest | None:
        rows, index = self._rows(body)
        few = self.form.encode_few(rows, index)
        return few and self._request(rows, *few)

    def _rows(self, body: bytes) -> tuple[list[dict[str, Any]], pd.Index]:
        rows: list[dict[str, Any]] = []
        items = self._items(body)
        try:
            for item in items:
                rows.append(self.form.as_row(item))
        except InputError as error:
            raise InputError(f"row {len(rows)}: {error}") from None
        return rows, pd.RangeIndex(len(rows), name="row")

    def _request(
        self, rows: list[dict[str, Any]], encoded: NDArray[Any], unseen: list[Unseen]
    ) -> EncodedRequest:
        kept = [[row.get(name) for name in self.identifiers] for row in rows]
        return EncodedRequest(encoded, kept, [one.note for one in unseen])


class TextReader(TableReader):
    key, batch_rows, most_inputs, suits_threads = "texts", 64, 512, True

    def is_small(self, encoded: NDArray[Any]) -> bool:
        return len(encoded) * encoded.shape[-1] <= SMALL_TOKENS


class ImageReader(Reader):
    """Reads in two steps, `files` and `decoded`, since only the first shows the second's cost."""

    key, small_inputs = "images", 2
    form: ImageFormat

    def read(self, body: bytes) -> EncodedRequest:
        return self.decoded(self.files(body)[0])

    def other_bodies(self) -> dict[str, Any]:
        file = {"type": "string", "contentMediaType": "application/octet-stream"}
        fields = {self.key: {"type": "array", "items": file}}
        form = {"schema": {"type": "object", "properties": fields, "required": [self.key]}}
        return {f"image/{kind.lower()}": {} for kind in IMAGE_TYPES} | {"multipart/form-data": form}

    def files(self, body: bytes, content_type: str = "") -> tuple[list[bytes], int]:
        """Return a request's image files and their number of pixels, without decoding them.

        The body is one image's file, a form of files, or JSON with files in base64.
        """
        is_form = content_type.lower().startswith("multipart/form-data")
        is_json = not is_form and body[:64].lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[")
        given = self._form(body, content_type) if is_form else [body]
        files, total = [], 0
        for at, item in enumerate(self._items(body) if is_json else given):
            with error_context(f"image {at}"):
                files.append(_from_base64(item) if is_json else item)
                pixels = _pixels_needed(files[-1], self.form)
            if pixels > MOST_PIXELS:
                raise TooLargeError(
                    f"image {at} needs more than the limit of {MOST_PIXELS:,} pixels"
                )
            if (total := total + pixels) > REQUEST_PIXELS:
                raise TooLargeError(f"a request's images have at most {REQUEST_PIXELS:,} pixels")
        return files, total

    def decoded(self, files: Sequence[bytes]) -> EncodedRequest:
        """Decode what `files` returned, with only one image in memory at its full size."""
        pixels = []
        for at, file in enumerate(files):
            with error_context(f"image {at}"):
                pixels.append(self.form.pixels([_opened(file)]))
        return EncodedRequest(np.concatenate(pixels), [()] * len(pixels), [])

    def _form(self, body: bytes, content_type: str) -> list[bytes]:
        """Return a multipart form's files in their order. Its other fields are ignored."""
        from python_multipart.multipart import FormParser, parse_options_header

        files: list[bytes] = []
        ended: list[bool] = []
        fields = count(1)

        def add(file: Any) -> None:
            files.append(file.file_object.getvalue())
            if len(files) > self.most_rows:
                raise TooManyError(f"a request holds at most {self.most_rows:,} images")

        def ignore(_: Any) -> None:
            if next(fields) > MOST_FIELDS + self.most_rows:
                raise TooManyError("the form has too many fields that are not files")

        try:
            boundary = parse_options_header(content_type)[1].get(b"boundary")
            in_memory: Any = {"MAX_MEMORY_FILE_SIZE": len(body)}
            end = partial(ended.append, True)
            parser = FormParser("multipart/form-data", ignore, add, end, boundary, config=in_memory)
            parser.write(body)
        except TooLargeError:
            raise
        except ValueError as error:
            raise InputError(f"the form cannot be read ({error!s:.100})") from None
        if not (ended and files):
            raise InputError(
                "the form must be whole and hold a file, as curl -F image=@cat.png does"
            )
        return files


def reader_for(bundle: Bundle) -> Reader:
    readers: dict[str, Any] = {"table": TableReader, "text": TextReader, "images": ImageReader}
    return readers[bundle.input_format.kind](bundle.input_format, chunk_rows(bundle))


def _from_base64(text: Any) -> bytes:
    """Decode base64, which may be a data URL or have the `base64` command's line breaks."""
    try:
        return base64.b64decode("".join(text.rpartition(";base64,")[2].split()), validate=True)
    except (ValueError, AttributeError):
        raise InputError("it must be a file's content in base64") from None


def _pixels_needed(content: bytes, form: ImageFormat) -> int:
    """Count an image's pixels at its largest. A thin strip grows before it is cropped."""
    try:
        short, long = sorted(_opened(content).size)
    except TooLargeError:
        return MOST_PIXELS + 1
    resized = form.size**2 if form.crop == 1 else form.short_side**2 * long // max(short, 1)
    return max(short * long, resized)


def _opened(content: bytes) -> Image.Image:
    """Read an image's header."""
    try:
        return Image.open(io.BytesIO(content), formats=IMAGE_TYPES)
    except Image.DecompressionBombError:
        raise TooLargeError("it has more pixels than Pillow opens") from None
    except UnidentifiedImageError:
        raise InputError(f"it is none of {', '.join(IMAGE_TYPES)}") from None
    except Exception as error:  # Pillow's decoders raise errors of many types for a damaged file.
        raise InputError(f"it cannot be read ({error})") from None
