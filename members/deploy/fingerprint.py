"""Tell whether a file has many of a model's training rows, without storing any of them.

This is a count sketch (Charikar et al., 2002) that keeps only its signs. Each row's hash votes for
the value of one bit. A new row then agrees with its bit half of the time, and a trained one a
little more often. So a hundred rows give a sign, and one row gives almost none.

It never shows that rows are new, since a rounded copy of a trained row has another hash.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.errors import InputError

# At least this many rows share a bit.
ROWS_PER_BIT, MOST_BYTES = 4, 2**16
# New rows are wrongly refused at these standard errors: one file in 10,000, and one of a program's
# many batches in 3 million.
FILE_ERRORS, BATCH_ERRORS = 3.7, 5

# Shaped (rows, 2): a hash of each row's inputs, and one of its targets.
RowKeys = NDArray[np.int64]


@dataclass(frozen=True)
class Fingerprint:
    """The `bits` in hexadecimal, and the mean `agreement` of the trained rows, from −1 to 1.

    `repeats` is the share of rows that have a twin. As many new rows may equal a trained one.
    """

    bits: str
    agreement: float
    repeats: float

    @classmethod
    def of(cls, trained: RowKeys) -> Self | None:
        """Return None if the rows are too few to hide in one byte."""
        hashes, copies = np.unique(_hashes(trained), return_counts=True)
        if not (size := 8 * min(len(hashes) // (8 * ROWS_PER_BIT), MOST_BYTES)):
            return None
        places, votes = _places_and_votes(hashes, size)
        sums = np.bincount(places, votes, minlength=size)
        agreement = float(np.abs(sums).sum()) / len(hashes)
        repeats = float(copies[copies > 1].sum()) / len(trained)
        return cls(np.packbits(sums > 0).tobytes().hex(), round(agreement, 3), round(repeats, 2))

    def refuse_trained(self, rows: RowKeys, errors: float = FILE_ERRORS) -> None:
        """Raise if the rows agree with the bits by so many standard errors more than new ones."""
        if not len(rows):
            return
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(self.bits), np.uint8))
        places, votes = _places_and_votes(np.unique(_hashes(rows)), len(bits))
        found = float(np.mean(votes * (2.0 * bits[places] - 1)))
        if found > self.repeats * self.agreement + errors / math.sqrt(len(votes)):
            raise InputError(
                f"the model trained on roughly {min(found / self.agreement, 1):.0%} of these rows, "
                "which would make it overconfident; give only rows that are new to it"
            )


def keys_of(inputs: pd.DataFrame, targets: NDArray[Any]) -> RowKeys:
    """Hash rows. Numbers count as float32, so that a file may be saved again in another way."""
    frames = inputs, pd.DataFrame(targets.astype(np.float64))
    with np.errstate(over="ignore"):
        rounded = [
            one.astype(dict.fromkeys(one.select_dtypes("float"), "float32")) for one in frames
        ]
    hashes = [pd.util.hash_pandas_object(one, index=False).to_numpy() for one in rounded]
    return np.column_stack(hashes).view(np.int64)


def _hashes(keys: RowKeys) -> NDArray[np.int64]:
    return keys[:, 0] + 3 * keys[:, 1]


def _places_and_votes(hashes: NDArray[np.int64], size: int) -> tuple[NDArray[np.int64], ...]:
    return hashes % size, np.where(hashes < 0, -1, 1)
