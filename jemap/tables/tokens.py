"""One batch of tokens: what readers of files and frames hand to models and profiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    from jaxtyping import Float


class Soft(NamedTuple):
    """Class probabilities that stand in for labels. A row that sums to w counts as w tokens."""

    probabilities: Any  # (N, K), dense or scipy.sparse
    classes: Sequence[str | int]  # the K columns' names


class Tokens(NamedTuple):
    """Tokens in the units that came in, with the features in the model's order.

    Labels and speakers are Arrow arrays (chunked or not) of strings or integers, or dictionaries
    of them. A null label marks an unlabelled token; `labels=None` marks them all. So it is with sessions and words.
    """

    x: Float[np.ndarray, "N D"]
    labels: pa.Array | pa.ChunkedArray | Soft | None
    speakers: pa.Array | pa.ChunkedArray
    weights: Float[np.ndarray, " N"] | None = None
    sessions: pa.Array | pa.ChunkedArray | None = None
    words: pa.Array | pa.ChunkedArray | None = None
    covariates: Mapping[str, pa.Array] | None = None  # numbers or text, by name


class Columns(NamedTuple):
    """The names of the columns that a model was fitted on, so that it can find them again."""

    features: tuple[str, ...] | None = None  # None where the features came without names
    speaker: tuple[str, ...] = ()  # several columns may make up one id
    label: str | None = None
    session: str | None = None
    word: str | None = None
    covariates: tuple[str, ...] = ()
    time: str | None = (
        None  # of a table with a row for each time point; "" if its rows are tokens all the same
    )
    token: str | None = None  # which of its rows belong together
