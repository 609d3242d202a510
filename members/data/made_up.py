"""Make up inputs for a student: most near the real ones, and some unlike any of them.

The near ones teach it the ensemble's predictions, and the far ones where the ensemble is unsure.
"""

from dataclasses import replace
from functools import singledispatch
from itertools import count as counting
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from members.data.batches import Batches, Vectors
from members.data.images import Images
from members.data.texts import Texts
from members.seeds import derive_seed, seeded_generator

FAR_SHARE = 0.1
# A row is mixed with one of its nearest, among at most so many rows.
NEIGHBOURS, MOST_COMPARED = 5, 10_000
# The share of a text's words that are dropped, and the share that are replaced.
CHANGED_WORDS = 0.15


def with_inputs(rows: Any, inputs: Any) -> Any:
    """Return rows of the same kind with other inputs, and with targets that are still to be set."""
    targets, own = rows.PER_ROW[:2]
    fields: dict[str, Any] = dict.fromkeys(rows.PER_ROW) | {own: inputs}
    fields[targets] = getattr(rows, targets).new_zeros(len(inputs))
    if isinstance(rows, Texts):  # In order of length, they need little padding.
        lengths, order = torch.from_numpy(rows.format.measure(inputs)[0]).sort(stable=True)
        fields |= {own: inputs[order.numpy()], "lengths": lengths}
    return replace(rows, **fields)


def inputs_of(rows: Batches) -> Any:
    """Return the features, pixels or strings, on the CPU."""
    inputs = getattr(rows, rows.PER_ROW[1])
    return inputs.cpu() if isinstance(inputs, Tensor) else inputs


@singledispatch
def made_up(rows: Any, form: Any, count: int, seed: int) -> Any:
    """Return `count` inputs like `inputs_of(rows)`. `form` is their input format."""
    raise NotImplementedError(type(rows))


@made_up.register
def _table_rows(rows: Vectors, form: Any, count: int, seed: int) -> Tensor:
    """Swap cells between neighbours, and add noise as in MUNGE (Buciluǎ et al., 2006)."""
    features, generator = inputs_of(rows), seeded_generator(seed, "made up")
    others = inputs_of(rows.sample(MOST_COMPARED, seed))
    first = torch.randint(len(features), (count,), generator=generator)
    used, places = first.unique(return_inverse=True)
    most = min(NEIGHBOURS + 1, len(others))
    each = (torch.cdist(some, others) for some in features[used].split(1024))
    nearest = torch.cat([distances.topk(most, largest=False).indices for distances in each])
    second = nearest[places, torch.randint(min(most - 1, 1), most, (count,), generator=generator)]
    far = int(FAR_SHARE * count)
    second[:far] = torch.randint(len(others), (far,), generator=generator)
    ours, theirs = features[first], others[second]
    widths = torch.tensor([column.width for column in form.columns])
    swapped = torch.rand(count, len(widths), generator=generator) < 0.5
    mixed = ours.where(swapped.repeat_interleave(widths, dim=1), theirs)
    spread = (ours - theirs)[:, form.quantities].abs() / 2
    spread[: far // 2] += 1
    mixed[:, form.quantities] += spread * torch.randn(spread.shape, generator=generator)
    return mixed


@made_up.register
def _images(rows: Images, form: Any, count: int, seed: int) -> Tensor:
    """Blend augmented images (Zhang et al., 2018). Far ones are blended with smooth noise."""
    generator, found = seeded_generator(seed, "made up"), []
    batches = (batch for at in counting() for batch, _ in rows.epoch(derive_seed(seed, at)))
    while count > 0:
        ours = form.unbatched(next(batches).cpu())[:count]
        size, side, _, channels = ours.shape
        theirs, share = (
            ours.roll(1, dims=0),
            torch.rand(size, 1, 1, 1, generator=generator) ** 2 / 2,
        )
        is_far = torch.rand(size, generator=generator) < FAR_SHARE
        grid = int(torch.randint(2, max(side // 2, 3), (), generator=generator))
        noise = torch.rand(size, channels, grid, grid, generator=generator) - 0.5
        noise = functional.interpolate(noise, (side, side), mode="bilinear").movedim(1, -1)
        level, contrast = 255 * torch.rand(2, size, 1, 1, 1, generator=generator)
        theirs[is_far], share[is_far] = (level + contrast * noise)[is_far], 1 - share[is_far]
        found.append(ours.lerp(theirs, share).round().clamp(0, 255).to(torch.uint8))
        count -= size
    return torch.cat(found)


@made_up.register
def _texts(rows: Texts, form: Any, count: int, seed: int) -> np.ndarray:
    """Drop and replace words. A far text has only random words of other texts."""
    generator = np.random.default_rng(derive_seed(seed, "made up"))
    words = np.array(
        [word for text in rows.strings.ravel().tolist() for word in text.split()], object
    )

    def changed(text: str, share: float) -> str:
        own = np.array(text.split(), object)
        is_replaced, is_dropped = generator.random((2, len(own))) < [[share], [CHANGED_WORDS]]
        own[is_replaced] = generator.choice(words, is_replaced.sum())
        return " ".join(own[~is_dropped]) or text

    chosen = rows.strings[generator.integers(rows.rows, size=count)]
    shares = np.where(generator.random(count) < FAR_SHARE, 1, CHANGED_WORDS)
    pairs = zip(chosen, shares, strict=True)
    return np.array([[changed(text, share) for text in row] for row, share in pairs], object)
