"""A prior with names: its classes, its features, and the way from a user's units to its coordinates."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from jemap.core.checks import as_floats
from jemap.core.prior import Prior, frozen, whitened
from jemap.core.scoring import Classifier, Exact, Scorer, Table
from jemap.core.token_model import GAUSSIAN, TokenModel
from jemap.core.trust import Referee, Screen
from jemap.costs import class_probabilities
from jemap.errors import JemapError
from jemap.io.store import StoredModel
from jemap.report import Report
from jemap.tables import arrow
from jemap.tables.inputs import as_ids, as_matrix, as_tokens, listed
from jemap.tables.names import Ids, Names, as_numpy
from jemap.tables.scales import LARGEST, rescale, scale_named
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
    ) -> None:
        if not isinstance(scoring, Table) and scoring not in ("exact", "table"):
            raise JemapError(f"scoring must be 'exact' or 'table', not {scoring!r}")
        if carry_over is not None and not 0 <= carry_over <= 1:
            raise JemapError(f"carry_over must be between 0 and 1, not {carry_over}")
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
        self._table = scoring if isinstance(scoring, Table) else None
        self.scoring = "table" if self._table else scoring

    @property
    def record(self) -> StoredModel:
        """The arguments that make this model. Its table is among them, as that is slow to make."""
        scoring = self.table if self.scoring == "table" else "exact"
        rest = (
            self.columns,
            self.scale,
            self.projection,
            self.report,
            scoring,
            self.token_model,
            self.carry_over,
        )
        return StoredModel(self.prior, self.labels, self.class_probs, *rest)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), tuple(self.record)

    @cached_property
    def classifier(self) -> Classifier:
        rule = self.table if self.scoring == "table" else Exact(self.prior.noise)
        return Classifier(self.prior, whitened(self.prior), Scorer(rule, self.token_model or GAUSSIAN))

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
        if self.projection is None:
            return False
        return not (np.isin(self.projection, (0, 1)).all() and (self.projection.sum(axis=0) == 1).all())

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
        return rescale(x, self.scale, self.features, where, self.reach if to_sum else None)

    def project(self, rescaled: Float[np.ndarray, "*shape D_in"]) -> Float[np.ndarray, "*shape D"]:
        rescaled = np.asarray(rescaled, np.float64)
        return rescaled if self.projection is None else rescaled @ self.projection

    def tokens(
        self, x: Any, labels: Any, speakers: Any, weights: Any = None, *, sessions: Any = None
    ) -> Tokens:
        """A batch of tokens, with a frame's columns matched to the model's features."""
        return as_tokens(x, labels, speakers, weights, sessions, self.columns.features, self.classes)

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
        and all((order == np.arange(len(order))).all() for order in correspondence(old, new))
    )


def correspondence(old: Population, new: Population) -> tuple[np.ndarray, np.ndarray]:
    """Where each of the old classes is among the new, and each of the new features among the old."""
    if old is new:
        return np.arange(len(old.classes)), np.arange(old.width)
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
    return relabel, features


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
