"""jemap as a scikit-learn classifier, and a splitter under which it has something to adapt to."""

import warnings
from collections.abc import Iterator
from datetime import date
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Bool, Float

from jemap import training
from jemap.distributed import alone
from jemap.errors import JemapError
from jemap.evaluation import protocol
from jemap.evaluation.sample import numbered
from jemap.model import Model
from jemap.tables.inputs import as_ids, column_names, listed
from jemap.tables.names import Ids

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.model_selection import BaseCrossValidator
    from sklearn.utils import assert_all_finite, check_array, check_consistent_length, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "jemap.sklearn needs scikit-learn 1.6 or later: pip install 'jemap[sklearn]'"
    ) from error

__all__ = ["EMAPClassifier", "EnrolmentKFold"]


class EMAPClassifier(ClassifierMixin, BaseEstimator):
    """A Gaussian classifier that adapts to each speaker, whose id is a column of X.

    Args:
        speaker: the name or position of that column. Every other one is a feature or a list of features.
        session: likewise the column of recording sessions, if there is one. It is no feature either.
        hyperprior, noise, class_probs, scale: as for `jemap.fit`.

    Attributes:
        classes_: the labels, in the order of the columns of `predict_proba`.
        model_, profiles_: jemap's own objects, through which to remove tokens, decide at a cost, or save.
    """

    def __init__(
        self,
        speaker: str | int = 0,
        *,
        session: str | int | None = None,
        hyperprior: float | str | None = "auto",
        noise: str = "auto",
        class_probs: Any = None,
        scale: str | None = None,
    ) -> None:
        self.speaker = speaker
        self.session = session
        self.hyperprior = hyperprior
        self.noise = noise
        self.class_probs = class_probs
        self.scale = scale

    @alone()
    def fit(self, X: Any, y: Any) -> Self:
        """Learn the prior from these speakers, and enrol them."""
        X = _table(X, fewest_rows=2)
        session = None if self.session is None else _position(X, self.session, "session")
        positions = _position(X, self.speaker), session
        (x, speakers, sessions), y = _columns(X, *positions), _labels(y)
        options = {name: getattr(self, name) for name in ("hyperprior", "noise", "class_probs", "scale")}
        model = training.fit(x, y, speakers, sessions=sessions, **options)
        profiles = model.adapt(x, y, speakers, sessions=sessions)
        if len(profiles) == len(y):
            message = f"no id is repeated in column {self.speaker!r} of X: is it the speaker's column?"
            warnings.warn(message, stacklevel=2)
        validate_data(self, X, skip_check_array=True)
        self.profiles_, self._positions = profiles, positions
        self.classes_ = profiles.model.classes.astype(y.dtype)
        return self

    @alone()
    def partial_fit(self, X: Any, y: Any = None, classes: Any = None) -> Self:
        """Enrol more tokens, without labels if `y` is None. The prior stays; only a first call fits it."""
        fitted = hasattr(self, "profiles_")
        if classes is not None:
            absent = np.setdiff1d(classes, self.classes_ if fitted else _labels(y))
            if len(absent):
                raise JemapError(
                    f"the first fit needs tokens of every class, and had no {listed(absent.tolist())}"
                )
        if not fitted:
            return self.fit(X, y)
        x, speakers, sessions = self._split(X)
        self.profiles_.update(x, None if y is None else _labels(y), speakers, sessions=sessions)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each row's likeliest class. A speaker who has not enrolled gets the prior."""
        x, speakers, sessions = self._split(X)
        return self.profiles_.predict(x, speakers, sessions=sessions).astype(self.classes_.dtype)

    def predict_proba(self, X: Any) -> Float[np.ndarray, "N C"]:
        x, speakers, sessions = self._split(X)
        return self.profiles_.predict_proba(x, speakers, sessions=sessions)

    @property
    def model_(self) -> Model:
        return self.profiles_.model

    def _split(self, X: Any) -> tuple[Any, Ids, Ids | None]:
        check_is_fitted(self)
        X = _table(X)
        validate_data(self, X, skip_check_array=True, reset=False)
        return _columns(X, *self._positions)


class EnrolmentKFold(BaseCrossValidator):
    """Hold out whole speakers, but for a few tokens of each, which go to the training fold to enrol them.

    Args:
        n_splits: speaker i, in the order of the ids as text, is tested in fold i mod `n_splits`.
        tokens: how many each held-out speaker enrols. They go round the speaker's classes in a random
            order, first rows first, so as many tokens as classes is one of each. Zero adapts nothing.
        speaker: the name or position of the ids' column in X. By default the ids are `groups`.
        random_state: the seed of that order.
    """

    __metadata_request__split: ClassVar = {"groups": True}

    def __init__(
        self, n_splits: int = 5, *, tokens: int = 3, speaker: str | int | None = None, random_state: int = 0
    ) -> None:
        if n_splits < 2 or tokens < 0:
            raise JemapError(f"n_splits must be 2 or more and tokens 0 or more, not {n_splits} and {tokens}")
        self.n_splits = n_splits
        self.tokens = tokens
        self.speaker = speaker
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def _iter_test_masks(self, X: Any, y: Any, groups: Any) -> Iterator[Bool[np.ndarray, " N"]]:
        if self.speaker is not None:
            X = _table(X)
            ids = _speakers(_column(X, _position(X, self.speaker)))
        elif groups is not None:
            ids = _speakers(groups)
        else:
            raise JemapError("the splitter needs the speakers: give it speaker=, or give split groups=")
        owners = numbered(ids)[1]
        labels = np.zeros_like(owners) if y is None else numbered(as_ids(_labels(y), "labels"))[1]
        check_consistent_length(owners, labels)
        tested = protocol.turns(labels, owners, self.random_state) >= self.tokens
        folds = [held & tested for held in protocol.held_out(owners, self.n_splits)]
        if sum(fold.any() for fold in folds) < self.n_splits:
            raise JemapError(
                f"each of the {self.n_splits} folds needs a speaker with more than {self.tokens} tokens"
            )
        yield from folds


def _table(X: Any, fewest_rows: int = 1) -> Any:
    """A frame with named columns as it is, since it may hold text and lists; anything else as an array."""
    if _names(X):
        return X
    dtype = None if hasattr(X, "dtype") else object
    return check_array(X, dtype=dtype, ensure_all_finite=False, ensure_min_samples=fewest_rows)


def _names(X: Any) -> list[str]:
    names = column_names(X) or []
    return names if all(isinstance(name, str) for name in names) else []


def _position(X: Any, speaker: str | int, role: str = "speaker") -> int:
    names, width = _names(X), X.shape[1]
    if width < 2:
        raise JemapError(f"X has {width} feature(s), but needs a column of speakers and another")
    if speaker in names:
        return names.index(speaker)
    if isinstance(speaker, Integral) and -width <= speaker < width:
        return int(speaker) % width
    columns = f"the columns {listed(names)}" if names else f"{width} columns without names"
    raise JemapError(f"{role}={speaker!r} is not the name or position of a column: X has {columns}")


def _columns(X: Any, speaker: int, session: int | None) -> tuple[Any, Ids, Ids | None]:
    """The features, the speakers and the sessions."""
    if speaker == session:
        raise JemapError("one column cannot be both the speaker and the session")
    taken, names = [speaker] if session is None else [speaker, session], _names(X)
    if names:
        x = {name: X[name] for position, name in enumerate(names) if position not in taken}
    else:
        x = check_array(
            np.delete(X, taken, axis=1), dtype=[np.float64, np.float32], ensure_all_finite="allow-nan"
        )
    return (
        x,
        _speakers(_column(X, speaker)),
        None if session is None else _ids(_column(X, session), "sessions"),
    )


def _column(X: Any, position: int) -> Any:
    return X[_names(X)[position]] if _names(X) else X[:, position]


def _speakers(column: Any) -> Ids:
    if (ids := _ids(column, "speakers")).null_count:
        raise JemapError(f"the speaker is missing in {ids.null_count:,} of the rows")
    return ids


def _ids(column: Any, what: str) -> Ids:
    first = np.asarray(column[:100])
    floats = (
        len(first)
        and first.dtype.kind != "M"
        and not any(isinstance(value, str | Integral | date | None) for value in first)
    )
    lacking = what == "sessions" and floats and any(value != value for value in np.asarray(column))
    return as_ids(_spelled(np.asarray(column)) if floats and not lacking else column, what)


def _spelled(ids: np.ndarray) -> np.ndarray:
    """Ids that share an array with features are floats, and after a scaler they are not even whole."""
    ids = ids if ids.dtype.kind == "f" else ids.astype(float)
    assert_all_finite(ids, input_name="speaker")
    if np.spacing(np.abs(ids).max()) > 1:
        raise JemapError(f"the speaker ids are too large for {ids.dtype} to tell apart: use a frame")
    distinct, codes = np.unique(ids.astype(float), return_inverse=True)
    return np.where(distinct % 1, distinct.astype(str), distinct.astype(np.int64).astype(str))[codes]


def _labels(y: Any) -> np.ndarray:
    y = column_or_1d(y, warn=True)
    if y.dtype.kind == "f":
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
    return y
