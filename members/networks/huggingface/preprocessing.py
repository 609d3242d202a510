"""Turn a model's tokenizer or image processor into the form that runs and predictors store."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from members.data.preprocessing.images import ImageFormat
from members.errors import InputError, import_extra

# The side of the made-up images that a processor is tried on.
SIDE = 600
# A text of which any tokenizer keeps something.
_SAMPLE = "a A 1"


def tokenizer_content(found: Any, rows: int) -> str:
    """Return tokenizer.json for a model that embeds `rows` ids.

    The tokenizer that it describes is never random, and marks where a pair's second text begins.
    """
    stored = json.loads(found.backend_tokenizer.to_str())
    # A token that was added without a row for it, as for padding, is read as ordinary text.
    stored["added_tokens"] = [token for token in stored["added_tokens"] if token["id"] < rows]
    if stored["model"].get("dropout"):
        stored["model"]["dropout"] = None
    library = import_extra("tokenizers", "hf")
    tokenizer = library.Tokenizer.from_str(json.dumps(stored))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    pair = tokenizer.encode(_SAMPLE, _SAMPLE)
    highest = max([*tokenizer.get_vocab().values(), *pair.ids])
    if highest >= rows:
        raise InputError(
            f"its tokenizer has ids up to {highest:,}, and the model embeds only {rows:,} tokens; "
            "save the model with its own tokenizer"
        )
    second = pair.sequence_ids.index(1) if 1 in pair.sequence_ids else 0
    if second and pair.sequence_ids[second - 1] == 0:
        marks = (found.sep_token_id, found.eos_token_id, *found.all_special_ids, 0)
        mark = next(one for one in marks if one is not None and one < rows)
        single, both = _template(tokenizer.encode(_SAMPLE)), _template(pair)
        both.insert(both.index(f"$B:{pair.type_ids[second]}"), f"#{mark}:0")
        special = {piece.partition(":")[0] for piece in single + both if piece[0] == "#"}
        tokens = [(piece, int(piece[1:])) for piece in sorted(special)]
        tokenizer.post_processor = library.processors.TemplateProcessing(single, both, tokens)
    return str(tokenizer.to_str())


def _template(encoding: Any) -> list[str]:
    """Describe an encoding by its texts, $A and $B, and its special ids, each with a token type."""
    pieces: list[str] = []
    for text, token, kind in zip(
        encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True
    ):
        piece = f"#{token}:{kind}" if text is None else f"${'AB'[text]}:{kind}"
        if text is None or piece not in pieces:
            pieces.append(piece)
    return pieces


def image_format(processor: Any) -> tuple[ImageFormat, bool]:
    """Measure what a processor does. Also return whether it puts blue first."""

    def processed(pixels: Any) -> NDArray[np.float64]:
        image = Image.fromarray(np.broadcast_to(pixels, (SIDE, SIDE, 3)).astype(np.uint8))
        values = processor(image, return_tensors="pt")["pixel_values"][0].double().numpy()
        if values.shape != (3, values.shape[-1], values.shape[-1]):
            raise InputError(
                f"its image processor gives {list(values.shape)} for an image, and multiswag "
                "makes only squares of three channels; use a file.py:function of your own"
            )
        return np.moveaxis(values, 0, -1)

    black, white, red = (processed(colour) for colour in (0, 255, (255, 0, 0)))
    size = len(black)
    black, white, red = (one[size // 2, size // 2] for one in (black, white, red))
    flipped = bool(np.abs(red - black).argmax() == 2)
    colours = slice(None, None, -1 if flipped else 1)
    std = 255 / (white - black)[colours]
    mean = -black[colours] * std

    # The slope of a ramp shows how much is cropped. Its tilt averages the pixels' rounding out.
    down, across = np.indices((SIDE, SIDE)) / SIDE
    ramps = (0.73 * across + 0.27 * down, 0.73 * down + 0.27 * across, 1 - across)
    ramp = (255 * np.stack(ramps, axis=-1)).round().astype(np.uint8)
    theirs = processed(ramp)[..., colours] * std + mean
    inner = theirs[:, size // 8 : size - size // 8, 0].mean(axis=0)
    kept = np.polyfit(np.arange(len(inner)), inner, 1)[0] * size / (0.73 * 255)
    crop = size / max(round(size / kept), size) if kept > 0.1 else 1.0

    resample = Image.Resampling(int(processor.resample)).name.lower()
    form = ImageFormat(size, 3, crop, resample, mean.round(4).tolist(), std.round(4).tolist())
    gap = np.abs(form.pixels([Image.fromarray(ramp)])[0] - theirs).mean()
    if not gap <= 1 + 255 / size:  # Libraries round a crop's corner differently, by one pixel.
        raise InputError(
            f"its {type(processor).__name__} does more than resize, crop and normalise, so pixels "
            f"would be off by {gap:.0f} of 255; use a file.py:function of your own"
        )
    return form, flipped
