"""From what a Python user holds (arrays, lists, pandas, polars or Arrow) to a batch of tokens."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float

from jemap.core.checks import as_floats
from jemap.errors import JemapError
from jemap.tables import arrow, ids
from jemap.tables.features import key
from jemap.tables.keys import FEW
from jemap.tables.names import Ids
from jemap.tables.tokens import Soft, Tokens

Features = tuple[str, ...] | None
_ARROW_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError, UnicodeError)


class Context(NamedTuple):
    """What a user may say of tokens, besides whose they are and their labels."""

    sessions: Any = None
    words: Any = None
    covariates: Any = None

    def or_from(self, x: Any, word: str | None, covariates: Sequence[str]) -> "Context":
        """With the word and the covariates that are not given taken from a frame's columns of these names."""
        names = (
            {key(name): name for name in column_names(x) or () if isinstance(name, str)}
            if word or covariates
            else {}
        )
        words = x[names[key(word)]] if self.words is None and word and key(word) in names else self.words
        own = {name: x[names[key(name)]] for name in covariates if key(name) in names}
        return Context(self.sessions, words, (own or None) if self.covariates is None else self.covariates)


def as_tokens(
    x: Any, labels: Any, speakers: Any, weights: Any, context: Context, features: Features, classes: Any
) -> Tokens:
    """One label, speaker, weight, session, word or value of a covariate stands for all the tokens."""
    refuse_column_names(x, labels, speakers, context.sessions, context.words)
    matrix, _ = as_matrix(x, features)
    size = len(matrix)
    if weights is not None:
        weights = as_floats("weights", weights)
        weights = np.full(size, weights) if weights.ndim == 0 else weights
    sessions, words = (
        None if given is None else as_ids(given, what, size)
        for what, given in zip(Context._fields, context[:2], strict=False)
    )
    labels, speakers = _as_labels(labels, size, classes), as_ids(speakers, "speakers", size)
    return Tokens(
        matrix, labels, speakers, weights, sessions, words, _as_covariates(context.covariates, size)
    )


def _as_covariates(given: Any, size: int) -> dict[str, pa.Array] | None:
    """Numbers become floats, unless they are categorical; all else becomes text."""
    if given is None:
        return None
    if (names := column_names(given)) is None and not name_of(given):
        raise JemapError("covariates must be a frame or a dict of columns, as in frame[['yob', 'gender']]")
    found = {}
    for name, values in (
        {str(name): given[name] for name in names} if names is not None else {given.name: given}
    ).items():
        try:
            column = arrow.whole(
                pa.array(values)
                if str(getattr(values, "dtype", "")) == "category"
                else as_arrow([values] * size if values is None or np.isscalar(values) else values)
            )
        except (*_ARROW_ERRORS, TypeError) as error:
            raise JemapError(f"covariate {name!r} must be all numbers or all text: {error}") from error
        if (
            pa.types.is_integer(column.type)
            or pa.types.is_floating(column.type)
            or pa.types.is_decimal(column.type)
        ):
            numbers = arrow.to_numpy(column.cast(pa.float64(), safe=False), np.nan)
            found[name] = arrow.from_numpy(numbers, ~np.isnan(numbers))
        elif pa.types.is_temporal(column.type):
            raise JemapError(
                f"covariate {name!r} holds times: give it as a number, such as the year, or as text"
            )
        else:
            if pa.types.is_dictionary(column.type):  # Arrow cannot decode one of string views
                column = column.dictionary.cast(pa.string()).take(column.indices)
            found[name] = ids.canonical(column, f"covariate {name!r}, row {{}}".format).cast(pa.string())
    return found


def check(tokens: Tokens) -> None:
    """Everything about a batch that does not depend on a model."""
    labels = tokens.labels.probabilities if isinstance(tokens.labels, Soft) else tokens.labels
    size, columns = len(tokens.x), dict(zip(Tokens._fields[1:-1], (labels, *tokens[2:-1]), strict=True))
    columns |= {f"values of {name!r}": values for name, values in (tokens.covariates or {}).items()}
    for what, column in columns.items():
        if (
            column is not None
            and (given := len(column) if isinstance(column, Ids) else column.shape[0]) != size
        ):
            raise JemapError(f"there are {size} tokens but {given} {what}")
    if tokens.speakers.null_count:
        raise JemapError(f"row {arrow.to_numpy(tokens.speakers.is_null()).argmax()} has no speaker")
    if tokens.weights is not None:
        if tokens.weights.ndim != 1:
            raise JemapError(f"weights must have shape ({size},), not {tokens.weights.shape}")
        require_weights(tokens.weights, "weights")


def require_weights(values: np.ndarray, what: str) -> None:
    if values.size and not 0 <= values.min() <= values.max() < 1e100:
        bad = values[~((values >= 0) & (values < 1e100))][0]
        raise JemapError(f"{what} must be finite and not negative (nor NaN), but one is {bad:g}")


def describe(tokens: Tokens, first: int = 0) -> Callable[[int], str]:
    """Names a row, counted from `first`, for a message."""

    def where(row: int) -> str:
        speaker = tokens.speakers[first + row].as_py()
        return f"row {first + row}" + (f" (speaker {speaker!r})" if speaker != "" else "")

    return where


def hard_labels(tokens: Tokens) -> Ids:
    if tokens.labels is None or isinstance(tokens.labels, Soft) or tokens.weights is not None:
        raise JemapError("a prior is fitted on tokens with one label each, and no weights")
    if tokens.labels.null_count:
        row = int(arrow.to_numpy(tokens.labels.is_null()).argmax())
        raise JemapError(f"{describe(tokens)(row)} has no label, and a prior is fitted on labelled tokens")
    return tokens.labels


def refuse_column_names(x: Any, *ids: Any) -> None:
    """The name of a column would pass for one id, and quietly give every token the prior."""
    for value in ids:
        if isinstance(value, str) and value in (column_names(x) or ()):
            raise JemapError(f"{value!r} names a column: pass the column itself, as in frame[{value!r}]")


def as_matrix(x: Any, features: Features = None) -> tuple[Float[np.ndarray, "N D"], Features]:
    """The tokens, and their features' names if they have any. A frame is searched for `features`."""
    names = column_names(x)
    if names is None and hasattr(type(x), "schema") and hasattr(x, "__arrow_c_stream__"):
        return as_matrix(pa.table(x), features)
    if names is None and (hasattr(x, "__arrow_c_stream__") or isinstance(x, pa.Array)):
        name = name_of(x) or "x"
        matrix, found = _stack({name: x})
        return matrix, found if name_of(x) else None
    if names is not None and features and not all(isinstance(name, str) for name in names):
        spelled = {str(name): name for name in names}  # as a fit names the columns that have only numbers
        if spelled.keys() >= set(source_columns(features, [*spelled])):
            return as_matrix({text: x[name] for text, name in spelled.items()}, features)
    if names is None or not all(isinstance(name, str) for name in names):
        if isinstance(x, Mapping) and not _is_sparse(x):
            return _stack(dict(x))[0], None
        x = x.toarray() if _is_sparse(x) else x
        matrix = x if type(x) is np.ndarray and x.dtype == np.float32 else as_floats("features", x)
        if matrix.ndim != 2:
            hint = "; use x[:, None] for one feature, or [x] for one token" if matrix.ndim == 1 else ""
            raise JemapError(f"x must be (tokens, features), not shape {matrix.shape}{hint}")
        return matrix, None
    wanted = names if features is None else source_columns(features, names)
    matrix, found = _stack({name: x[_match(name, names)] for name in wanted})
    if features is not None and found != features:
        raise JemapError(f"the columns hold {len(found)} features, which are not {listed(features)}")
    return matrix, found


def source_columns(features: Sequence[str], present: Sequence[str] = ()) -> list[str]:
    """The columns that hold these features: `emb[3]` is in the list column `emb`, unless it is `present`."""
    plain = {name.casefold() for name in present}
    columns = (name if name.casefold() in plain else re.sub(r"\[\d+\]$", "", name) for name in features)
    return list(dict.fromkeys(columns))


def column_names(frame: Any) -> list[Any] | None:
    if hasattr(type(frame), "collect") or hasattr(type(frame), "compute"):
        remedy = "collect" if hasattr(type(frame), "collect") else "compute"
        raise JemapError(f"a lazy {type(frame).__name__} holds no rows yet: pass its .{remedy}()")
    if isinstance(frame, Mapping) and not _is_sparse(frame):
        return list(frame)
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return list(frame.column_names)
    return list(frame.columns) if hasattr(type(frame), "columns") else None


def _is_sparse(matrix: Any) -> bool:
    return hasattr(type(matrix), "tocsr")


def private(tokens: Tokens) -> Tokens:
    """A stream's batch, as a copy if its maker could fill the same arrays again while they are still in use."""
    x, weights = tokens.x, tokens.weights
    weights = None if weights is None else weights.copy()
    return tokens._replace(x=x.copy() if x.flags.writeable else x, weights=weights)


def name_of(series: Any) -> str | None:
    name = getattr(series, "name", None)
    return name if name and isinstance(name, str) else None


def as_ids(values: Any, what: str, size: int = 1) -> Ids:
    """Labels or speaker ids, null where missing. A single one is repeated `size` times."""
    if values is None or isinstance(values, str | bytes | int | float | np.generic | UUID | Decimal | date):
        if type(values) is str and size <= FEW and values.isascii():
            return arrow.from_list([values] * size)
        codes = arrow.from_numpy(np.zeros(size, np.int8))
        return pa.DictionaryArray.from_arrays(
            codes, as_ids(np.array([values]) if isinstance(values, np.datetime64) else [values], what)
        )
    try:
        column = arrow.whole(as_arrow(_flat(values)))
    except (*_ARROW_ERRORS, TypeError) as error:
        raise JemapError(f"{what} must be all strings or all integers, in one column: {error}") from error
    return ids.canonical(column, f"{what}, row {{}}".format)


def reusable(values: Any) -> Any:
    return list(values) if isinstance(values, Iterator) else values


def as_texts(speakers: Any) -> list[str]:
    """The distinct ids, in the form in which they are matched."""
    if isinstance(speakers, str) and speakers.isascii():
        return [speakers]
    return pc.unique(as_ids(speakers, "speakers").cast(pa.large_string())).drop_null().to_pylist()


def _as_labels(labels: Any, size: int, classes: Any) -> Ids | Soft | None:
    if labels is None or isinstance(labels, Soft):
        return labels
    if len(classes) != 1:  # with one class, a single column may be its probability
        labels = _flat(labels, unless=classes)
    if (names := column_names(labels)) is not None:
        return Soft(np.column_stack([as_floats("probabilities", labels[name]) for name in names]), names)
    nested = isinstance(labels, list | tuple) and labels and np.ndim(labels[0]) == 1
    if nested or getattr(labels, "ndim", 1) == 2:
        return Soft(labels.tocsr() if _is_sparse(labels) else as_floats("probabilities", labels), classes)
    return as_ids(labels, "labels", size)


def _flat(values: Any, unless: Any = ()) -> Any:
    """The column of a frame or array that has only one, unless it has one of these names."""
    if (names := column_names(values)) is not None:
        return values[names[0]] if len(names) == 1 and str(names[0]) not in map(str, unless) else values
    return values[:, 0] if isinstance(values, np.ndarray) and values.shape[1:] == (1,) else values


def as_arrow(values: Any) -> Ids:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "__arrow_c_stream__") and str(getattr(values, "dtype", "")).lower() != "object":
        return pa.chunked_array(values)
    if np.ma.isMaskedArray(values):
        column = as_arrow(values.data)
        return pc.if_else(
            arrow.from_numpy(np.ma.getmaskarray(values)), pa.nulls(len(column), column.type), column
        )
    if not hasattr(values, "__array__"):
        return _from_objects(list(values))
    values = np.asarray(values)
    if values.ndim == 1 and values.dtype.kind in "biuf":
        return arrow.from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False))
    if values.ndim == 1 and values.dtype.kind == "M":
        return pa.array(values.astype("M8[us]"))
    if values.ndim == 1 and values.dtype.kind == "U" and values.size:
        return _from_fixed_width(values)
    return _from_objects(values.astype(object))


def _from_objects(values: Any) -> pa.Array:
    """Arrow has no type for an integer of over 64 bits, and its older versions have none for a UUID."""
    kinds = set(map(type, values[:65]))
    if len(values) <= 64 and (kinds == {str} or (kinds == {int} and max(map(abs, values)) < 2**63)):
        return arrow.from_list(list(values))
    if UUID not in kinds:
        with suppress(OverflowError):
            return pa.array(values, from_pandas=True)
    return pa.array(
        [str(one) if isinstance(one, int | np.integer | UUID) else one for one in values], from_pandas=True
    )


def _from_fixed_width(values: np.ndarray) -> pa.Array:
    """Arrow encodes NumPy's strings one Python object at a time; ASCII needs only narrowing."""
    points = np.ascontiguousarray(values).view(np.uint32)
    if points.max() < 128:
        narrow, lengths = points.astype(np.uint8), np.strings.str_len(values)
        if np.count_nonzero(narrow) == lengths.sum():
            return arrow.from_bytes(narrow[narrow != 0], lengths)
    return pa.array(values.tolist(), pa.large_string())


def _match(wanted: str, names: list[str]) -> str:
    matches = [name for name in names if name == wanted]
    matches = matches or [name for name in names if name.casefold() == wanted.casefold()]
    if len(matches) != 1:
        problem = "is more than one" if matches else "is no"
        raise JemapError(f"there {problem} column {wanted!r} among {listed(names)}")
    return matches[0]


def _stack(columns: dict[str, Any]) -> tuple[Float[np.ndarray, "N D"], tuple[str, ...]]:
    parts: list[np.ndarray] = []
    names: list[str] = []
    for name, column in columns.items():
        try:
            values = _numbers(arrow.whole(as_arrow(column)))
        except (*_ARROW_ERRORS, TypeError) as error:
            raise JemapError(
                f"column {name!r} cannot be a feature: {error}. Pass a frame of the features alone"
            ) from error
        parts.append(values[:, None] if values.ndim == 1 else values)
        names += [name] if values.ndim == 1 else [f"{name}[{index}]" for index in range(values.shape[1])]
    if len({len(part) for part in parts}) != 1:
        raise JemapError("x must have at least one column, and all of one length")
    return parts[0] if len(parts) == 1 else np.concatenate([part.T for part in parts]).T, tuple(names)


def _numbers(column: pa.Array) -> np.ndarray:
    kind = column.type
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = arrow.to_numpy(pc.list_value_length(column))
        width = lengths.max(initial=0)
        if (lengths != width).any():
            raise TypeError(f"row {lengths.argmin()} has {lengths.min()} values, and others have {width}")
        return _numbers(column.flatten()).reshape(len(column), width)
    if not (
        pa.types.is_primitive(kind) or pa.types.is_null(kind) or pa.types.is_decimal(kind)
    ) or pa.types.is_temporal(kind):
        raise TypeError(f"it holds {kind}, not numbers")
    return arrow.to_numpy(column if kind == pa.float32() else column.cast(pa.float64(), safe=False), np.nan)


def listed(names: Sequence[Any], limit: int = 12) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(repr(name) for name in names[:limit]) + more
