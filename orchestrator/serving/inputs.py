"""Turn a request's body into encoded rows, or say what is wrong with it."""

import base64
import io
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from pydantic_core import from_json

from members.data.preprocessing.cells import column_name
from members.data.preprocessing.images import ImageFormat
from members.data.preprocessing.tables import TableFormat
from members.data.preprocessing.texts import PADDING, TextFormat
from members.deploy.bundle import Bundle
from members.deploy.predictor import chunk_rows
from members.errors import InputError, error_context

MOST_TEXTS = 512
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


class Inputs(NamedTuple):
    """A request's encoded rows, each row's identifiers, and notes on unusual values."""

    encoded: NDArray[Any]
    kept: Sequence[Sequence[Any]]
    notes: list[str]


class Reader:
    """Reads the requests for one predictor. `key` names the list that a JSON body holds."""

    def __init__(self, bundle: Bundle) -> None:
        self.form = form = servable(bundle)
        is_text = isinstance(form, TextFormat)
        self.key = "images" if isinstance(form, ImageFormat) else "texts" if is_text else "rows"
        self.most_rows = min(chunk_rows(bundle), MOST_TEXTS) if is_text else chunk_rows(bundle)
        self.identifiers = list(form.identifiers) if isinstance(form, TableFormat) else []
        self._names = form.names if isinstance(form, TableFormat) else []
        self._defaults = form.defaults if isinstance(form, TableFormat) else {}
        self._known = {*self.identifiers, *self._names}
        self._by_folded = {name.casefold(): name for name in [*self.identifiers, *self._names]}

    def read(self, body: bytes) -> Inputs:
        """Raise `InputError` for a bad body."""
        if isinstance(self.form, ImageFormat):
            return self.decoded(self.files(body)[0])
        rows = self._rows(body)
        if inputs := self._few(self.form, rows):
            return inputs
        frame = pd.DataFrame(rows, _numbered(rows), self._names, object)
        encoded, unseen = self.form.encode(frame), self.form.unseen(frame)
        return Inputs(encoded, self._kept(rows), [one.note for one in unseen])

    def read_quickly(self, body: bytes) -> Inputs | None:
        """Like `read`, but return None unless it is a table whose rows encode without pandas."""
        return self._few(self.form, self._rows(body)) if type(self.form) is TableFormat else None

    def joined(self, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Join the encoded rows of several requests."""
        if isinstance(self.form, TextFormat):
            longest, filler = max(one.shape[2] for one in parts), [[self.form.pad_id], [PADDING]]
            padded = [np.full((len(one), 2, longest), filler, one.dtype) for one in parts]
            for whole, one in zip(padded, parts, strict=True):
                whole[:, :, : one.shape[2]] = one
            parts = padded
        return np.concatenate(parts)

    def _few(self, form: TableFormat, rows: list[dict[str, Any]]) -> Inputs | None:
        if (found := form.encode_few(rows, _numbered(rows))) is None:
            return None
        return Inputs(found[0], self._kept(rows), [one.note for one in found[1]])

    def _kept(self, rows: list[dict[str, Any]]) -> list[list[Any]]:
        return [[row.get(name) for name in self.identifiers] for row in rows]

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

    def _rows(self, body: bytes) -> list[dict[str, Any]]:
        return [self._row(at, item) for at, item in enumerate(self._items(body))]

    def _row(self, at: int, item: Any) -> dict[str, Any]:
        names = self._names
        if isinstance(self.form, TextFormat) and not isinstance(item, dict):
            if len(texts := item if isinstance(item, list) else [item]) != len(names):
                raise InputError(f"row {at}: it must hold a text for {' and '.join(names)}")
            item = dict(zip(names, texts, strict=True))
        if not isinstance(item, dict):
            raise InputError(
                f"row {at}: it must be an object with the keys {', '.join(names[:30])}"
            )
        if not self._known <= item.keys():
            others = (key for key in item if key not in self._known)
            matched = {self._by_folded.get(column_name(key).casefold()): key for key in others}
            renamed = {name: item[key] for name, key in matched.items() if name}
            item = self._defaults | renamed | item
        if missing := [name for name in names if name not in item]:
            raise InputError(
                f"row {at}: it lacks the column(s) {', '.join(missing[:30])}; an empty cell is null"
            )
        for name in (*names, *self.identifiers):
            if isinstance(item.get(name), list | dict):
                raise InputError(f"row {at}: '{name}' must hold one value")
        return item

    def files(self, body: bytes, content_type: str = "") -> tuple[list[bytes], int]:
        """Return a request's image files and their number of pixels, without decoding them.

        The body is one image's file, a form of files, or JSON with files in base64.
        """
        assert isinstance(self.form, ImageFormat)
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

    def decoded(self, files: Sequence[bytes]) -> Inputs:
        """Decode what `files` returned, with only one image in memory at its full size."""
        assert isinstance(self.form, ImageFormat)
        pixels = []
        for at, file in enumerate(files):
            with error_context(f"image {at}"):
                pixels.append(self.form.pixels([_opened(file)]))
        return Inputs(np.concatenate(pixels), [()] * len(pixels), [])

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


def servable(bundle: Bundle) -> TableFormat | ImageFormat:
    if bundle.preprocessing is None:
        raise InputError(
            "this predictor was trained on your own datasets, so only your code can prepare its "
            "inputs: call multiswag.Predictor.load(...).predict in a service of your own"
        )
    return bundle.preprocessing


def _numbered(rows: Sequence[object]) -> pd.Index:
    return pd.RangeIndex(len(rows), name="row")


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
