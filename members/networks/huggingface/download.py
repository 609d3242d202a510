"""Read a model's configuration, preprocessing and weights. No code of the model's is ever run."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from members.data.preprocessing.images import ImageFormat
from members.errors import InputError, first_line
from members.networks import HUGGING_FACE
from members.networks.huggingface import transformers
from members.networks.huggingface.lora import merged
from members.networks.huggingface.preprocessing import image_format, tokenizer_content
from members.networks.huggingface.source import PinnedModel, sources_of
from members.networks.huggingface.text import TRIAL_TOKENS, TextTraits, tried
from members.seeds import global_seed

# The default limit on tokens, if the model's own is higher: attention's cost grows with its square.
USUAL_MAX_TOKENS = 512
# The key of a stored configuration that holds the model's pins, and what its trials found.
FINDINGS = "multiswag"
# Tokenizers that have no limit report a huge one.
_NO_LIMIT = 10**9


@dataclass(frozen=True)
class Tokenizer:
    """A model's tokenizer.json, its id for padding, and its limit on tokens if it has one."""

    content: str
    pad_id: int
    max_tokens: int | None


@dataclass(frozen=True)
class ModelFiles:
    """What a run needs of a model beside its weights. `config` is the content of config.json."""

    config: str
    tokenizer: Tokenizer | None = None
    images: ImageFormat | None = None

    @property
    def pins(self) -> list[str]:
        return list(findings(self.config).get("pins", ()))


def model_files(name: str, text: bool, images: bool, max_tokens: int | None = None) -> ModelFiles:
    """Fetch the configuration, and the preprocessing of text or of images if that is asked for.

    A model for text is tried on `max_tokens`, or on the usual number if that is more.
    """
    library = transformers()
    with _fetching(name):
        model, adapter = sources_of(name)
        config = _fetched(library.AutoConfig, model)
    _check_kind(name, config, text, images)
    unused = ("_name_or_path", "id2label", "label2id")
    stored = {key: value for key, value in config.to_dict().items() if key not in unused}
    found: dict[str, Any] = {"pins": [source.pin for source in (adapter, model) if source]}
    tokenizer = form = None
    with _fetching(name):
        if text:
            built = configuration(name, json.dumps(stored, default=str))
            source = adapter if adapter and adapter.file("tokenizer_config.json") else model
            tokenizer, traits = _for_text(source, built, max(max_tokens or 0, USUAL_MAX_TOKENS))
            found["text"] = asdict(traits)
        if images:
            source = adapter if adapter and adapter.file("preprocessor_config.json") else model
            form, found["blue_first"] = image_format(_fetched(library.AutoImageProcessor, source))
    return ModelFiles(
        json.dumps(stored | {FINDINGS: found}, indent=2, default=str), tokenizer, form
    )


def configuration(name: str, content: str) -> Any:
    """Build a configuration from the stored content of config.json."""
    library = transformers()
    try:
        settings = json.loads(content, object_hook=_without_code)
        settings.pop(FINDINGS, None)
        config = library.AutoConfig.for_model(**settings)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"the configuration of {name} is damaged, or needs a newer transformers than "
            f"{library.__version__} ({error!s:.80})"
        ) from error
    config.use_cache = False
    return config


def findings(content: str) -> dict[str, Any]:
    return dict(json.loads(content).get(FINDINGS, {}))


def pretrained_model(
    name: str, auto_class: Any, config: Any, pins: Sequence[str]
) -> tuple[nn.Module, set[str]]:
    """Load the published weights. Also return the names of those that the files lack."""
    with _fetching(name):
        source, adapter = sources_of(name, pins)
        with source.without_adapter() as place:
            model, found = auto_class.from_pretrained(
                place,
                config=config,
                dtype=torch.float32,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **source.options,
            )
        model = merged(model, adapter) if adapter else model
    return model, {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}


def _check_kind(name: str, config: Any, text: bool, images: bool) -> None:
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantised; choose a model with floating-point weights")
    if config.model_type == "timm_wrapper":
        inner = name.removeprefix(HUGGING_FACE)
        inner = inner.removeprefix("timm/") if inner.startswith("timm/") else config.architecture
        raise InputError(f"{name} is one of timm's networks; name it timm:{inner}")
    if images and type(config) not in transformers().MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(f"{name} is a {config.model_type} model, which does not classify images")
    if text and not hasattr(config, "vocab_size"):
        raise InputError(f"{name} is a {config.model_type} model, which does not take text alone")


def _fetched(auto_class: Any, source: PinnedModel) -> Any:
    return auto_class.from_pretrained(source.place, trust_remote_code=False, **source.options)


def _for_text(source: PinnedModel, config: Any, wanted: int) -> tuple[Tokenizer, TextTraits]:
    library, rows = transformers(), config.vocab_size
    found = _fetched(library.AutoTokenizer, source)
    # Without its files, transformers gives a tokenizer that has only the special tokens.
    if not hasattr(found, "backend_tokenizer") or len(found) <= len(found.all_special_ids):
        raise ValueError("it has no tokenizer.json, nor files that convert to one")
    content, limit = tokenizer_content(found, rows), found.model_max_length
    if (positions := getattr(config, "max_position_embeddings", None) or 0) > 0:
        limit = min(limit, positions)
    special = {*found.all_special_ids, getattr(config, "pad_token_id", None)}
    ordinary = [token for token in range(min(rows, len(found))) if token not in special]
    longest = int(min(limit, wanted))
    try:
        with global_seed("trial"):
            model = library.AutoModel.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
            traits, most = tried(model, ordinary[-TRIAL_TOKENS:], longest)
    except Exception as error:  # Each architecture fails in its own way.
        raise InputError(
            f"a {config.model_type} model failed a trial on text "
            f"({type(error).__name__}: {first_line(error):.200})"
        ) from error
    limit = most if most < longest else limit
    pad_id = found.pad_token_id if (found.pad_token_id or rows) < rows else 0
    return Tokenizer(content, pad_id, int(limit) if limit < _NO_LIMIT else None), traits


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings that can name code on the hub, such as an attention kernel."""
    return {k: v for k, v in settings.items() if k != "auto_map" and "_implementation" not in k}


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    """Give any failure as one line, and hide the library's reports on the head that is replaced."""
    logging = transformers().logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub's client has errors of its own.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} needs code from its repository, which multiswag does not run; if you "
                "trust it, load it in a file.py:function of your own"
            ) from error
        raise InputError(f"{name} could not be fetched ({first_line(error):.200})") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
