"""A corpus in memory, with its classes and speakers numbered in the order of their names as text."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jemap import learn
from jemap.evaluation.protocol import Codes, Mask, visits_of
from jemap.population import numbered_features
from jemap.tables import arrow
from jemap.tables.frames import as_corpus
from jemap.tables.inputs import (
    Context,
    check,
    describe,
    hard_labels,
)
from jemap.tables.names import Ids, Names, as_numpy
from jemap.tables.scales import rescale


class Sample(NamedTuple):
    """Labelled tokens, already on their scale. `labels` are positions in `classes`."""

    x: Float[np.ndarray, "N D"]
    labels: Codes
    owners: Codes
    classes: np.ndarray
    sessions: Codes | None = None  # each speaker's, numbered in order of appearance
    words: pa.Array | None = None
    covariates: Mapping[str, pa.Array] | None = None
    features: tuple[str, ...] = ()

    @property
    def speakers(self) -> int:
        return int(self.owners.max(initial=-1)) + 1

    @property
    def codes(self) -> tuple[Codes, Codes]:
        return self.labels, self.owners

    @property
    def class_names(self) -> pa.Array:
        return arrow.from_list([str(name) for name in self.classes])

    def tokens(self, rows: Mask) -> tuple[Float[np.ndarray, "n D"], pa.Array, Codes]:
        """The arguments of `fit` or `adapt` for these rows, with the labels as text."""
        labels = pa.DictionaryArray.from_arrays(arrow.from_numpy(self.labels[rows]), self.class_names)
        return self.x[rows], labels, self.owners[rows]

    def context(self, rows: Mask) -> dict[str, Any]:
        """Their keywords for these rows."""
        mask = arrow.from_numpy(rows)
        return {
            "sessions": None if self.sessions is None else self.sessions[rows],
            "words": None if self.words is None else self.words.filter(mask),
            "covariates": self.covariates
            and {name: one.filter(mask) for name, one in self.covariates.items()},
        }

    def take(self, rows: Mask) -> "Sample":
        classes, labels = np.unique(self.labels[rows], return_inverse=True)
        owners = np.unique(self.owners[rows], return_inverse=True)[1]
        return Sample(
            self.x[rows], labels, owners, self.classes[classes], **self.context(rows), features=self.features
        )


def as_sample(
    x: Any, labels: Any, speakers: Any, scale: str | None = None, context: Context = Context()
) -> Sample:
    """Check the tokens all at once, so that an error names the user's row and not a fold's."""
    tokens, features, _ = as_corpus(x, labels, speakers, context)
    matrix = tokens.x
    check(tokens)
    classes, codes = numbered(hard_labels(tokens))
    if len(classes):
        learn.check_size(len(classes), matrix.shape[1])
    matrix = rescale(matrix, scale, names := features or numbered_features(matrix.shape[1]), describe(tokens))
    owners = numbered(tokens.speakers)[1]
    visits = None if tokens.sessions is None else visits_of(owners, Names().add(tokens.sessions) + 1)
    return Sample(matrix, codes, owners, as_numpy(classes), visits, tokens.words, tokens.covariates, names)


def numbered(ids: Ids) -> tuple[pa.Array, Codes]:
    """The distinct ids, sorted as text, and each id's position among them."""
    names = Names()
    codes = names.add(ids)
    distinct, places = names.sorted(as_text=True)
    return distinct, places[codes]
