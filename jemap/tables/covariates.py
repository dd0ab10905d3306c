"""Covariates, and the *design*: the columns of numbers that stand for them in sums.

A numeric covariate has two columns, 1 and its value. A categorical one has an indicator for each level. Where it is
missing, all are zero. The effects are linear in these columns, so profiles keep only their sums.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float

from jemap.errors import JemapError, JemapWarning
from jemap.tables import arrow, ids
from jemap.tables.features import key

Given: TypeAlias = Mapping[str, pa.Array]  # float64, or text; null where missing
LARGEST = 1e15


class Covariate(NamedTuple):
    name: str
    levels: tuple[str, ...] | None  # None if it is numeric
    of_speaker: bool = False

    @property
    def columns(self) -> list[tuple[str, str | bool]]:
        """What each column of the design stands for, in a form that another model can match."""
        return [(key(self.name), part) for part in ((False, True) if self.levels is None else self.levels)]

    @property
    def terms(self) -> list[str]:
        """The names of its effects. Each level is set against the first."""
        return [self.name] if self.levels is None else [f"{self.name}={level}" for level in self.levels[1:]]

    def design(self, values: pa.Array) -> Float[np.ndarray, "N Q"]:
        if self.levels is None:
            numbers = arrow.to_numpy(as_numbers(self.name, values), np.nan)
            return np.column_stack([~np.isnan(numbers), np.nan_to_num(numbers)])
        coded = (
            ids.canonical(values, f"covariate {self.name!r}, row {{}}".format)
            .cast(pa.string())
            .dictionary_encode()
        )
        places = {level.casefold(): place for place, level in enumerate(self.levels)}
        places |= {level: place for place, level in enumerate(self.levels)}
        given = coded.dictionary.to_pylist()
        found = [places.get(level, places.get(level.casefold(), -1)) for level in given]
        if -1 in found:
            unseen = given[found.index(-1)]
            warnings.warn(
                f"the model never saw {self.name} {unseen!r}, and takes it as missing",
                JemapWarning,
                stacklevel=2,
            )
        codes = np.array([*found, -1])[arrow.to_numpy(coded.indices, -1)]
        return 1.0 * (codes[:, None] == np.arange(len(self.levels)))

    def known(self, design: Float[np.ndarray, "N Q"]) -> Float[np.ndarray, " N"]:
        """The weight of the tokens that had a value."""
        return design[:, 0] if self.levels is None else design.sum(1)

    def values(self, design: Float[np.ndarray, "P Q"]) -> pa.Array:
        """From averages of the design."""
        known = self.known(design) > 0.5
        if self.levels is None:  # less what averaging has added in the last digits
            return arrow.from_numpy(np.array([float(f"{value:.12g}") for value in design[:, 1]]), known)
        return arrow.from_list(self.levels).take(arrow.from_numpy(design.argmax(1), known))


class Effects(NamedTuple):
    """In the model's coordinates. μ0 is for an average speaker, and for each class's average context."""

    covariates: tuple[Covariate, ...]
    offsets: Float[np.ndarray, "Q C D"]  # of a token, for each column of the design
    spread: Float[np.ndarray, "Q R"]  # a root of the covariance of speakers' designs
    contexts: Float[np.ndarray, "C Q"]  # each class's average design, in the covariates of tokens
    estimates: Float[np.ndarray, "T C D"]  # for each term
    errors: Float[np.ndarray, "T C D"]  # their standard errors

    @property
    def of_speaker(self) -> Bool[np.ndarray, " Q"]:
        return np.array([one.of_speaker for one in self.covariates for _ in one.columns])

    def lacking(self, design: Float[np.ndarray, "P Q"]) -> Bool[np.ndarray, "P Q"]:
        """The columns of the speakers' covariates that are missing."""
        found = np.zeros(design.shape, bool)
        for one, columns in spans(self.covariates):
            found[:, columns] = one.of_speaker & (one.known(design[:, columns]) < 0.5)[:, None]
        return found

    def loadings(self, lacking: Bool[np.ndarray, " Q"]) -> Float[np.ndarray, "C D R"]:
        """What a speaker's prior gains in width, if those columns are not known."""
        return np.einsum("qr,qcd->cdr", self.spread[lacking], self.offsets[lacking])


def spans(covariates: Sequence[Covariate]) -> Iterator[tuple[Covariate, slice]]:
    start = 0
    for one in covariates:
        yield one, slice(start, start := start + len(one.columns))


def design_of(covariates: Sequence[Covariate], given: Given | None, size: int) -> Float[np.ndarray, "N Q"]:
    """One that is not given at all is missing. Others that are given are passed over."""
    by_key = {key(name): values for name, values in (given or {}).items()}
    own = {key(one.name): one.name for one in covariates}
    if (unknown := [name for name in given or {} if key(name) not in own]) and own.keys() - by_key.keys():
        message = f"the model has no covariate {unknown[0]!r}; it has {', '.join(map(repr, own.values()))}"
        if len(unknown) == len(by_key):
            raise JemapError(message)
        warnings.warn(message, JemapWarning, stacklevel=2)
    parts = [
        one.design(by_key[key(one.name)]) if key(one.name) in by_key else np.zeros((size, len(one.columns)))
        for one in covariates
    ]
    return np.concatenate(parts, axis=1)


def speakers_design(
    covariates: Sequence[Covariate], sums: Float[np.ndarray, "P Q"]
) -> Float[np.ndarray, "P Q"]:
    """Each speaker's own covariates, from the sums over their tokens. Those of tokens are zero."""
    found = np.zeros_like(sums)
    for one, columns in spans(covariates):
        if one.of_speaker:
            found[:, columns] = sums[:, columns] / np.maximum(one.known(sums[:, columns]), 1e-300)[:, None]
    return found


def as_numbers(name: str, values: pa.Array) -> pa.Array:
    """Text may have a decimal comma."""
    try:
        if not pa.types.is_floating(values.type):
            values = pc.replace_substring(values.cast(pa.string()), ",", ".").cast(pa.float64())
    except pa.ArrowException as error:
        value = re.search(r"'.*'", str(error))
        raise JemapError(
            f"covariate {name!r} is numeric, but one value is {value[0] if value else error}"
        ) from error
    if (np.abs(arrow.to_numpy(values)) > LARGEST).any():
        raise JemapError(f"covariate {name!r} must be finite, and within ±{LARGEST:g}")
    return values
