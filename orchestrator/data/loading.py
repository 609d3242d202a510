"""Tell what kind of data a source is, and load it."""

import tempfile
from pathlib import Path

from members.data.preprocessing.cells import column_name
from members.data.preprocessing.images import ImageFormat
from members.errors import InputError, error_context
from members.networks.huggingface.download import Tokenizer
from members.usercode import held
from orchestrator.data.custom.loading import load_custom
from orchestrator.data.dataset import NAMES, Dataset, Kind
from orchestrator.data.file_kinds import is_table
from orchestrator.data.frames import categorical_names
from orchestrator.data.images import archives, folders, known
from orchestrator.data.images.loading import load_images
from orchestrator.data.images.source import Source
from orchestrator.data.origin import Origin
from orchestrator.data.rules import USUAL_RULES, Rules
from orchestrator.data.sources import local_path
from orchestrator.data.tables.loading import load_table
from orchestrator.data.tables.texts import load_texts
from orchestrator.locations import check_whole
from orchestrator.settings.experiment import DATA_SETS, is_function
from orchestrator.settings.sections import Data

ONLY_FOR: dict[tuple[Kind, ...], tuple[str, ...]] = {
    ("images",): ("image_size", "augment", "mean", "std"),
    ("table", "images"): ("stream",),
    ("table", "text"): (
        *("target", "ignore", "decimal", "date_order", "sheet", "categorical"),
        *("test_source", "test_rows", "split_column", "group", "time", "weight", "missing"),
    ),
    ("table", "text", "images"): ("encoding",),
    ("table",): ("keep_outliers", "features"),
    ("text",): ("text", "max_tokens"),
    ("own",): ("ignore_index", "params"),
}


def kind_of(source: str, tokenised: bool) -> Kind:
    """Tell the kind of data. A table is text if the network has a tokenizer."""
    if is_function(source):
        return "own"
    return "images" if not is_table(source) else "text" if tokenised else "table"


def checked_kind(settings: Data, tokenised: bool) -> Kind:
    """Tell the kind of data, and refuse the settings that go with another."""
    source = settings.source
    check_whole("data.source", source)
    kind = kind_of(source, tokenised)
    for others, keys in ONLY_FOR.items():
        for key in keys if kind not in others else ():
            if getattr(settings, key) not in (None, [], {}):
                raise InputError(
                    f"data.{key}: goes with {NAMES[others[0]]}, and data.source is {NAMES[kind]}"
                )
    if settings.task == "multilabel" and kind not in ("table", "text"):
        raise InputError(
            f"data.task: multilabel goes with a table, and data.source is {NAMES[kind]}"
        )
    if kind != "own" and settings.root is not None and source not in known.TORCHVISION_SETS:
        raise InputError(
            f"data.root: goes with {', '.join(known.TORCHVISION_SETS)} and your own datasets only; "
            "give a folder of images or a table as data.source"
        )
    return kind


def load_dataset(
    settings: Data,
    seed: int,
    test: bool = True,
    published: ImageFormat | None = None,
    tokenizer: Tokenizer | None = None,
    rules: Rules = USUAL_RULES,
    origin: Origin | None = None,
) -> Dataset:
    """Load the data. With `test=False`, the test split is skipped and the others are unchanged.

    `published` and `tokenizer` are the preprocessing of a pretrained network.
    """
    source, kind = settings.source, checked_kind(settings, tokenizer is not None)
    if origin and kind != origin.kind:
        raise InputError(f"model.start_from: that run's data is not {NAMES[kind]}")
    if kind == "own":
        return load_custom(settings, seed, test)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if kind == "images":
            images = _images(settings, scratch, rules)
            return load_images(images, settings, seed, test, published, origin)
        keys = ("source", "test_source", "test_rows")
        given = {key: address for key in keys if (address := getattr(settings, key))}
        paths = {key: local_path(f"data.{key}", address, scratch) for key, address in given.items()}
        settings = _for_frame(settings) if held.is_frame(source) else settings
        if tokenizer:
            return load_texts(paths, settings, seed, test, tokenizer, rules, origin)
        return load_table(paths, settings, seed, test, rules, origin)


def _for_frame(settings: Data) -> Data:
    """Keep a DataFrame's categories as such, even if they are numbers."""
    frame, tested = held.object_named(settings.source), settings.test_source or ""
    if held.is_frame(tested) and frame.equals(held.object_named(tested)):
        raise InputError("data.test_source: it is data.source, which is trained on")
    with error_context("data.source"):
        codes = categorical_names(frame)
    targets = list(map(column_name, settings.targets or frame.columns[-1:].map(str)))
    task = settings.task or (
        "classification" if len(targets) == 1 and targets[0] in codes else None
    )
    return settings.model_copy(
        update={"categorical": [*settings.categorical, *codes], "task": task}
    )


def _images(settings: Data, scratch: Path, rules: Rules) -> Source:
    if settings.source in DATA_SETS:
        return known.source_of(settings.source, settings.root, scratch, "data")
    path = local_path("data.source", settings.source, scratch)
    with error_context("data.source"):
        encoding = settings.encoding if rules.utf8_zip_names else "cp437"
        folder = archives.unpacked(path, scratch / "all", encoding)
        return folders.image_folder(folder)
