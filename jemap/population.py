"""A prior with names: its classes, its features, and the way from a user's units to its coordinates."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from jemap.core.checks import as_floats
from jemap.core.missing import completed
from jemap.core.prior import Prior, frozen, whitened
from jemap.core.scoring import Classifier, Exact, Scorer, Table
from jemap.core.stats import offsets_of_design
from jemap.core.token_model import GAUSSIAN, TokenModel
from jemap.core.trust import Referee, Screen
from jemap.costs import class_probabilities
from jemap.errors import JemapError
from jemap.io.store import StoredModel
from jemap.report import Report
from jemap.tables import arrow
from jemap.tables.cells import WHOLE, Cells, Part
from jemap.tables.covariates import Effects, design_of
from jemap.tables.inputs import Context, as_ids, as_matrix, as_tokens, listed
from jemap.tables.names import Ids, Names, as_numpy
from jemap.tables.scales import LARGEST, mixes, project, rescale, scale_named
from jemap.tables.tokens import Columns, Tokens

FARTHEST = 1e6  # standard deviations, at which a token costs a sum six of its sixteen digits
_NO_COLUMNS = Columns()


class Population:
    """What a model says of speakers in general, which is all that their profiles need of it. It never changes.

    The prior lives in the model's coordinates: the features put on `scale`, times `projection`.
    """

    def __init__(
        self,
        prior: Prior,
        classes: Any,
        class_probs: Any = "equal",
        columns: Columns = _NO_COLUMNS,
        scale: str | None = None,
        projection: Float[np.ndarray, "D_in D"] | None = None,
        report: Report | None = None,
        scoring: str | Table = "exact",
        token_model: TokenModel | None = None,
        carry_over: float | None = None,
        word_share: float | None = None,
        covariates: Effects | None = None,
        fill: Float[np.ndarray, " D_in"] | None = None,
    ) -> None:
        if not isinstance(scoring, Table) and scoring not in ("exact", "table"):
            raise JemapError(f"scoring must be 'exact' or 'table', not {scoring!r}")
        for name, share in {"carry_over": carry_over, "word_share": word_share}.items():
            if share is not None and not 0 <= share <= 1:
                raise JemapError(f"{name} must be between 0 and 1, not {share}")
        self.prior = _on_host(prior)
        self.class_names = _distinct(classes, len(self.prior.mean))
        self.labels = self.class_names.take(np.arange(len(self.class_names)))
        self.classes = as_numpy(self.labels)
        self.classes.flags.writeable = False
        self.class_probs = frozen(class_probabilities(class_probs, self.classes.tolist()))
        self.projection = None if projection is None else _checked(projection, self.prior.mean.shape[1])
        self.width = self.prior.mean.shape[1] if self.projection is None else len(self.projection)
        self.columns = columns._replace(features=_feature_names(columns.features, self.width))
        self.scale = scale
        self._inverse = scale_named(scale).inverse
        self.report, self.token_model = report, token_model
        self.carry_over = None if carry_over is None else float(carry_over)  # λ, between two sessions
        self.word_share, self.covariates = word_share, covariates
        self.fill = fill  # for missing features, if the coordinates mix them
        self._table = scoring if isinstance(scoring, Table) else None
        self.scoring = "table" if self._table else scoring

    @property
    def record(self) -> StoredModel:
        """The arguments that make this model. Its table is among them, as that is slow to make."""
        scoring = self.table if self.scoring == "table" else "exact"
        names = self.columns, self.scale, self.projection, self.report
        learned = self.token_model, self.carry_over, self.word_share, self.covariates, self.fill
        return StoredModel._make([self.prior, self.labels, self.class_probs, *names, scoring, *learned])

    def new_cells(self, part: Part = WHOLE) -> Cells:
        return Cells(
            len(self.classes), self.width, len(self.covariates.offsets) if self.covariates else 0, part
        )

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), tuple(self.record)

    @cached_property
    def classifier(self) -> Classifier:
        rule = self.table if self.scoring == "table" else Exact(self.prior.noise)
        return Classifier(
            self.prior,
            whitened(self.prior),
            Scorer(rule, self.token_model or GAUSSIAN, self.covariates and self.covariates.offsets),
        )

    @property
    def guesser(self) -> Classifier:
        """What labels the unlabelled tokens, which is always by the table."""
        return self.classifier._replace(scorer=self.classifier.scorer._replace(rule=self.table))

    @cached_property
    def table(self) -> Table:
        return self._table or Table.of(self.prior)

    @property
    def pools_sessions(self) -> bool:
        return self.carry_over in (None, 1)

    @cached_property
    def screen(self) -> Screen:
        return Screen.of(self.prior, self.token_model or GAUSSIAN, self.projection)

    @cached_property
    def _screen_of_coordinates(self) -> Screen:
        return Screen.of(self.prior, self.token_model or GAUSSIAN)

    def suspicion(
        self, x: Float[np.ndarray, "N D_in+Q"], labels: Int[np.ndarray, " N"]
    ) -> Float[np.ndarray, " N"]:
        """Over one for a labelled token that cannot be trusted at sight."""
        if self.covariates is None and not np.isnan(x.sum()):
            return self.screen.suspicion(x, labels)
        return self._screen_of_coordinates.suspicion(self.completed(self.adjusted(x, labels), labels), labels)

    def located(self, x: Float[np.ndarray, "N D_in+Q"]) -> Float[np.ndarray, "N D+Q"]:
        """Tokens as profiles keep them, with the features in the model's coordinates."""
        found = self.project(x[:, : self.width])
        return found if self.covariates is None else np.column_stack([found, x[:, self.width :]])

    def adjusted(
        self, x: Float[np.ndarray, "N D_in+Q"], labels: Int[np.ndarray, " N"]
    ) -> Float[np.ndarray, "N D"]:
        """Their coordinates, less what their covariates add. Sums may take the place of tokens."""
        found, effects = self.project(x[:, : self.width]), self.covariates
        return (
            found
            if effects is None
            else found - offsets_of_design(effects.offsets, x[:, self.width :], labels)
        )

    def completed(
        self, x: Float[np.ndarray, "N D"], labels: Int[np.ndarray, " N"]
    ) -> Float[np.ndarray, "N D"]:
        """With what the population leads one to expect of the features that they lack."""
        if not np.isnan(x.sum()):
            return x
        return completed(x, labels, self.prior.mean[labels], self.prior.noise + self.prior.blocks)

    def design(self, tokens: Tokens) -> Float[np.ndarray, "N Q"]:
        if self.covariates is None and tokens.covariates:
            raise JemapError(
                f"the model was fitted without covariates, so it cannot use {listed([*tokens.covariates])}"
            )
        if self.covariates is None:
            return np.zeros((len(tokens.x), 0))
        return design_of(self.covariates.covariates, tokens.covariates, len(tokens.x))

    @cached_property
    def referee(self) -> Referee:
        return Referee.of(self.prior, self.token_model or GAUSSIAN)

    @cached_property
    def reach(self) -> Float[np.ndarray, " D_in"]:
        """How large each feature may be in a sum, which must keep the digits of the ordinary tokens beside it."""
        if self.scale:  # both scales are bounded
            return np.full(self.width, LARGEST)
        spread = np.sqrt(np.linalg.diagonal(self.prior.noise + self.prior.blocks).max(0))
        leverage = 1 / spread if self.projection is None else (np.abs(self.projection) / spread).max(1)
        deviations = FARTHEST + 100 * (np.abs(self.prior.mean) / spread).max()
        return deviations / np.maximum(leverage, deviations / LARGEST)

    @cached_property
    def features(self) -> tuple[str, ...]:
        """The names of the features that come in: x0, x1, ... if they came without."""
        return self.columns.features or numbered_features(self.width)

    @cached_property
    def projected(self) -> bool:
        """Whether the coordinates mix features, and so have no units. Dropping features does not count."""
        return mixes(self.projection)

    @property
    def coordinates(self) -> tuple[str, ...]:
        """The names of the prior's axes."""
        if self.projection is None:
            return self.features
        if self.projected:
            return tuple(f"projected_{axis + 1}" for axis in range(self.projection.shape[1]))
        return tuple(self.features[kept] for kept in self.projection.argmax(axis=0))

    def transform(self, x: Any) -> Float[np.ndarray, "N D"]:
        """Tokens in the model's coordinates."""
        return self.project(self.rescale(as_matrix(x, self.columns.features)[0]))

    def to_units(self, points: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        """Coordinates in the units that came in. Projected coordinates stay as they are."""
        return points if self.projected else self._inverse(points)

    def rescale(
        self,
        x: Float[np.ndarray, "N D_in"],
        where: Callable[[int], str] = "row {}".format,
        to_sum: bool = False,
    ) -> Float[np.ndarray, "N D_in"]:
        """Checked tokens on the model's scale, which is how profiles sum them."""
        if x.shape[1] != self.width:
            raise JemapError(
                f"the tokens have {x.shape[1]} features, and the model {self.width}: {listed(self.features)}"
            )
        x = rescale(x, self.scale, self.features, where, self.reach if to_sum else None)
        x = x if self.token_model is None else self.token_model.without_blanks(x)
        if not (self.projected and np.isnan(x.sum())):
            return x
        if self.fill is None:
            row, column = np.argwhere(np.isnan(x))[0]
            raise JemapError(
                f"feature {self.features[column]!r} is missing in {where(int(row))}; this model needs them all"
            )
        return np.where(np.isnan(x), self.fill, x)

    def project(self, rescaled: Float[np.ndarray, "*shape D_in"]) -> Float[np.ndarray, "*shape D"]:
        rescaled = np.asarray(rescaled, np.float64)
        return rescaled @ self.projection if self.projected else project(rescaled, self.projection)

    def tokens(
        self,
        x: Any,
        labels: Any,
        speakers: Any,
        weights: Any = None,
        *,
        sessions: Any = None,
        words: Any = None,
        covariates: Any = None,
    ) -> Tokens:
        """A batch of tokens, with a frame's columns matched to the model's features."""
        context = Context(sessions, words, covariates).or_from(x, self.columns.word, self.columns.covariates)
        return as_tokens(x, labels, speakers, weights, context, self.columns.features, self.classes)

    def class_indices(self, labels: Ids | None, size: int = 0) -> Int[np.ndarray, " N"]:
        """Each label's place among the classes, or -1 for a null. None stands for `size` nulls."""
        if labels is None:
            return np.full(size, -1, np.int32)
        indices = self.class_names.find(labels)
        if np.count_nonzero(indices < 0) > labels.null_count:
            unknown = labels[int(((indices < 0) & arrow.to_numpy(labels.is_valid())).argmax())].as_py()
            known = listed(self.classes.tolist())
            raise JemapError(f"the model does not know the label {unknown!r}: its classes are {known}")
        return indices

    def with_class_probs(self, class_probs: Any) -> Self:
        """The same model with other class probabilities: "equal", a mapping from class, or a sequence."""
        return type(self)(*self.record._replace(class_probs=class_probs))

    def with_scoring(self, scoring: str) -> Self:
        """The same model, scored by each speaker's "exact" R_k or by the faster "table"."""
        return type(self)(*self.record._replace(scoring=scoring))

    def __repr__(self) -> str:
        scale = f", {self.scale} scale" if self.scale else ""
        projected = f", projected to {len(self.coordinates)}" if self.projected else ""
        return f"Model({len(self.classes)} classes, {self.width} features{scale}{projected})"


def require_model(model: Any) -> Any:
    if not isinstance(model, Population):
        raise JemapError(f"this call needs a Model, not a {type(model).__name__}")
    return model


def numbered_features(width: int) -> tuple[str, ...]:
    return tuple(f"x{index}" for index in range(width))


def numbered_alike(old: Population, new: Population) -> bool:
    """Whether cells can pass from one to the other as they are."""
    return old is new or (
        len(old.classes) == len(new.classes)
        and _design_columns(old) == _design_columns(new)
        and all((order == np.arange(len(order))).all() for order in correspondence(old, new))
    )


def correspondence(old: Population, new: Population) -> tuple[np.ndarray, np.ndarray]:
    """Where each of the old classes is among the new, and each of the new features among the old.

    The columns of the design follow the features, with -1 for one that the old model lacks.
    """
    if old is new:
        return np.arange(len(old.classes)), np.arange(old.width + len(_design_columns(old)))
    if old.scale != new.scale:
        raise JemapError(f"the scales differ: {old.scale or 'none'} and {new.scale or 'none'}")
    features = np.arange(old.width)
    ours, theirs = ([name.casefold() for name in model.features] for model in (old, new))
    by_name = old.columns.features and new.columns.features and ours != theirs
    if old.width != new.width or (by_name and not len(set(ours)) == len({*ours} & {*theirs}) == old.width):
        raise JemapError(f"the features differ: {listed(old.features)} and {listed(new.features)}")
    if by_name:
        features[np.argsort(theirs)] = np.argsort(ours)
    relabel = new.class_names.find(old.labels)
    if (relabel < 0).any():
        raise JemapError(f"the classes differ: only one side has {listed(old.classes[relabel < 0].tolist())}")
    places = {column: old.width + place for place, column in enumerate(_design_columns(old))}
    return relabel, np.array([*features, *(places.get(column, -1) for column in _design_columns(new))])


def _design_columns(model: Population) -> list[tuple]:
    return (
        [column for one in model.covariates.covariates for column in one.columns] if model.covariates else []
    )


def _on_host(prior: Prior) -> Prior:
    if not isinstance(prior, Prior):
        raise JemapError(f"a model needs a jemap.Prior, not {type(prior).__name__}")
    return Prior(*(None if part is None else frozen(np.asarray(part, np.float64)) for part in prior))


def _distinct(classes: Any, size: int) -> Names:
    given = as_ids(classes, "classes")
    names = Names(given)
    if len(given) != size or given.null_count:
        raise JemapError(f"the prior has {size} classes, but {len(given) - given.null_count} are named")
    if len(names) != size:
        raise JemapError(f"class {Counter(given.to_pylist()).most_common(1)[0][0]!r} is named twice")
    return names


def _checked(projection: Any, axes: int) -> Float[np.ndarray, "D_in D"]:
    projection = as_floats("the projection", projection)
    if projection.ndim != 2 or projection.shape[1] != axes or not np.isfinite(projection).all():
        raise JemapError(f"the projection must be finite, with shape (features, {axes})")
    return frozen(projection)


def _feature_names(features: Any, width: int) -> tuple[str, ...] | None:
    if features is not None and not len(features) == len(set(features)) == width:
        raise JemapError(f"the model has {width} features, so it needs {width} distinct names for them")
    return None if features is None else tuple(features)
