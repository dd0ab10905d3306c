"""What tables and Kaldi archives have in common: they are sources of batches of tokens."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Float

from jemap.tables.scales import LARGEST, scale_named
from jemap.tables.tokens import Columns, Tokens
from jemap.threads import ahead

SAMPLE_ROWS = 1 << 13  # from which columns are chosen; of a million shuffled speakers, 30 then come twice
END_BYTES = 1 << 20  # of each end of a table, by which it is known again
_FINITE = f"features must be finite, and within ±{LARGEST:g}"


class Chunk(NamedTuple):
    """Some rows of one file, as its format's reader found them."""

    texts: dict[str, pa.Array]
    x: Float[np.ndarray, "N D"]  # NaN where a value is missing
    rows: Any  # their numbers, for messages
    done: float  # the share of the file read so far


class Excerpt(NamedTuple):
    """Consecutive rows of the input, and the tokens of those that can be used."""

    tokens: Tokens
    usable: Bool[np.ndarray, " N"] | None  # None where all are
    names: dict[str, pa.Array]  # for every row: its speaker, any label, and columns to be copied
    done: float  # the share of the input read so far


class Fault(NamedTuple):
    row: int
    column: int
    cause: str


class Source(ABC):
    """Files of tokens. Memory does not grow with their size."""

    paths: list[Path]
    columns: Columns
    left_out: Counter[str]  # why tokens were left out ("with no label"), and how many
    lacking: Counter[str]  # how many of the tokens given lack each feature
    used = 0  # tokens given so far
    digests: list[tuple[str, bytes]]  # each file that has been read, and a hash of what it holds

    @abstractmethod
    def describe(self) -> str:
        """Say what is taken from the files."""

    @abstractmethod
    def share(self, rank: int, size: int) -> None:
        """Read only every `size`th file from now on, starting at `rank`."""

    @abstractmethod
    def _read(self) -> Iterator[Excerpt]: ...

    def rows(self) -> Iterator[Excerpt]:
        """Read all the files, a batch ahead of the caller."""
        self.left_out, self.lacking, self.used, self.digests = Counter(), Counter(), 0, []
        for rows in ahead(self._read()):
            self.used += len(rows.tokens.x)
            rows.tokens.x.flags.writeable = False  # so that nobody need copy it to keep it
            yield rows

    def tokens(self) -> Iterator[Tokens]:
        """The usable rows, in batches that are not empty."""
        return (rows.tokens for rows in self.rows() if len(rows.tokens.x))


def matrix(columns: Sequence[pa.Array]) -> Float[np.ndarray, "N D"]:
    """Set columns of floats side by side, with NaN for null. Fortran order makes it a plain copy."""
    batch = pa.RecordBatch.from_arrays(columns, names=[""] * len(columns))
    return batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()


def all_usable(x: Float[np.ndarray, "N D"], scale: str | None) -> bool:
    """Whether no value is missing or bad, found without making a mask."""
    return not x.size or scale_named(scale).least <= float(x.min()) <= float(x.max()) <= LARGEST


def first_bad_value(x: Float[np.ndarray, "N D"], scale: str | None, may_be_missing: bool) -> Fault | None:
    """The first value that a model on this scale would refuse."""
    x, (_, _, least, needs) = np.asarray(x, np.float64), scale_named(scale)
    bad = (x < least) | (x > LARGEST) | (not may_be_missing and np.isnan(x))
    if not bad.any():
        return None
    row, column = divmod(int(bad.argmax()), x.shape[1])
    value = x[row, column]
    return Fault(row, column, f"the value is {value:g}, but {needs if abs(value) <= LARGEST else _FINITE}")
