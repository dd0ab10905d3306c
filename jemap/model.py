"""The model that users hold: a population, with the calls that make profiles of it, and store it."""

import os
from contextlib import closing
from typing import Any

import numpy as np
from jaxtyping import Float

from jemap.adaptation import export
from jemap.adaptation.saving import Origin
from jemap.distributed import PROCESS, current
from jemap.errors import JemapError
from jemap.io import outputs, store
from jemap.io.database import Database
from jemap.io.sqlite import is_database
from jemap.population import Population
from jemap.profiles import Profiles
from jemap.tables.cells import Cells
from jemap.tables.inputs import as_texts, check, describe, hard_labels
from jemap.tables.names import Names


class Model(Population):
    """What `jemap.fit` learns, or your own prior with a name for each class. It never changes."""

    def predict(self, x: Any, *, covariates: Any = None) -> np.ndarray:
        """Each token's likeliest class, for a speaker of whom nothing is known."""
        return Profiles(self).predict(x, "", covariates=covariates)

    def predict_proba(self, x: Any, *, covariates: Any = None) -> Float[np.ndarray, "N C"]:
        return Profiles(self).predict_proba(x, "", covariates=covariates)

    def decide(
        self, x: Any, costs: Any = None, *, reject: float | None = None, covariates: Any = None
    ) -> np.ndarray:
        """As `Profiles.decide`, for a speaker of whom nothing is known."""
        return Profiles(self).decide(x, "", costs, reject=reject, covariates=covariates)

    def adapt(
        self,
        x: Any,
        labels: Any,
        speakers: Any,
        weights: Any = None,
        *,
        sessions: Any = None,
        words: Any = None,
        covariates: Any = None,
    ) -> "Profiles[Model]":
        """Profiles of these speakers. See `Profiles.update` for what the labels may be."""
        profiles = Profiles(self, self.new_cells())
        profiles.update(x, labels, speakers, weights, sessions=sessions, words=words, covariates=covariates)
        return profiles

    def effects(self) -> Any:
        """A pandas frame of what one unit of each covariate adds to each class and feature, with a 90% interval."""
        return export.as_frame(export.effects(self))

    def log_likelihood(self, x: Any, labels: Any, speakers: Any, *, covariates: Any = None) -> float:
        """The log density of all the tokens, in the model's coordinates, with the means integrated out."""
        from jemap import learn  # which imports JAX

        check(tokens := self.tokens(x, labels, speakers, covariates=covariates))
        if not len(tokens.x):
            return 0.0
        x, indices = self.rescale(tokens.x, describe(tokens)), self.class_indices(hard_labels(tokens))
        for row in np.flatnonzero(np.isnan(x).any(1))[:1]:
            raise JemapError(
                f"{describe(tokens)(int(row))} has a missing feature, and the log-likelihood needs them all"
            )
        x = self.adjusted(np.column_stack([x, self.design(tokens)]), indices)
        batch = learn.Batch(x, indices, Names().add(tokens.speakers))
        return learn.log_likelihood(self.prior, batch)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Store it, in place of nothing or of another model."""
        with outputs.writing(path, outputs.MODEL) as file:
            store.write(file, self.record, None)


def _copied(path: str | os.PathLike[str], speakers: Any) -> tuple[store.StoredModel, Cells | None, None]:
    with closing(Database(path)) as database:
        record, cells = database.load() if speakers is None else database.read(as_texts(speakers))
        cells.hold_files(database.files)
    return record, cells, None


def load(path: str | os.PathLike[str], speakers: Any = None) -> Any:
    """The `Model` or the `Profiles` in a file, or a copy in memory of those in a store.

    Given `speakers`, only those are read, if they are there.
    """
    path = current().own(path) if PROCESS in os.fspath(path) else path
    record, cells, identity = _copied(path, speakers) if is_database(path) else store.load(path, speakers)
    if cells is None:
        return Model(*record)
    profiles = Profiles(Model(*record), cells)
    profiles.origins.note(path, Origin(identity if speakers is None else None, profiles.model))
    return profiles
