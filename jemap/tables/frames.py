"""Which columns of a frame are features, when a model is fitted on it."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jemap.errors import JemapError
from jemap.tables import arrow
from jemap.tables.features import WORD, is_known, key, unfit
from jemap.tables.inputs import (
    Context,
    Features,
    as_arrow,
    as_ids,
    as_matrix,
    as_tokens,
    check,
    column_names,
    name_of,
    refuse_column_names,
)
from jemap.tables.names import Ids, Names
from jemap.tables.tokens import Tokens

_SAMPLE_ROWS = 2000


class Corpus(NamedTuple):
    tokens: Tokens
    features: Features
    notes: tuple[str, ...]  # of the columns that were passed over


def as_corpus(x: Any, labels: Any, speakers: Any, context: Context = Context()) -> Corpus:
    """A frame that holds the labels or the speakers too is a whole table, of which not every number is a feature."""
    refuse_column_names(x, labels, speakers, *context[:2])
    context = context.or_from(x, WORD, ())
    names = column_names(x) or []
    given = (
        {"labels": labels, "speakers": speakers, "sessions": context.sessions, "words": context.words}
        if names
        else {}
    )
    ids = {name for what, column in given.items() for name in _holders(x, names, column, what)}
    others = {
        WORD,
        *(key(str(name)) for name in column_names(context.covariates) or [name_of(context.covariates)]),
    }
    ids |= {name for name in names if key(str(name)) in others}
    matrix, features = as_matrix({str(name): x[name] for name in names if name not in ids} if ids else x)
    tokens = as_tokens(matrix, labels, speakers, None, context, None, ())
    if not (ids and features):
        return Corpus(tokens, features, ())
    check(tokens)
    # A sample finds the few columns that are worth a look in full.
    reasons = _unfit(tokens, features, [name for name in features if not name.endswith("]")], _SAMPLE_ROWS)
    reasons = reasons and _unfit(tokens, features, [*reasons], len(matrix))
    kept = [column for column, name in enumerate(features) if name not in reasons]
    notes = tuple(f"the column {name!r} {reason}, and is not a feature" for name, reason in reasons.items())
    if not kept:
        raise JemapError(f"no column holds measurements: {'; '.join(notes)}")
    return Corpus(
        tokens._replace(x=matrix[:, kept] if reasons else matrix), tuple(features[k] for k in kept), notes
    )


def _unfit(tokens: Tokens, features: tuple[str, ...], names: list[str], rows: int) -> dict[str, str]:
    columns = np.isin(features, names)
    return unfit(
        np.compress(columns, features).tolist(), tokens.x[:rows, columns], Names().add(tokens.speakers[:rows])
    )[0]


def _holders(frame: Any, names: list[Any], given: Any, what: str) -> list[Any]:
    """The columns that these ids were made from, however they have been renamed, recoded or converted since."""
    if np.isscalar(given) or given is None or np.ndim(given) > 1:
        return []
    ids, source = as_ids(given, what), getattr(given, "name", None)
    return [name for name in names if _holds(frame[name], ids, name == source or is_known(str(name)))]


def _holds(column: Any, ids: Ids, named: bool) -> bool:
    """A column that is `named` as these ids are, or as ids often are, need only determine them."""
    try:
        values = arrow.whole(as_arrow(column))
    except (pa.ArrowException, TypeError, OverflowError):
        return named
    if len(values) != len(ids) or not len(ids):
        return named
    spread = arrow.from_numpy(np.arange(0, len(ids), 1 + len(ids) // _SAMPLE_ROWS))
    for own, theirs in (
        (values.slice(0, 50), ids.slice(0, 50)),
        (_taken(values, spread), _taken(ids, spread)),
        (values, ids),
    ):
        try:
            codes, their_codes = Names().add(as_ids(own, "")), Names().add(theirs)
        except JemapError:  # such as fractions, which are no ids
            return False
        meaning = np.zeros(codes.max() + 2, np.int64)
        meaning[codes] = their_codes
        if (meaning[codes] != their_codes).any():
            return False
    if codes.max() == their_codes.max():
        return named or 0 < codes.max() < len(ids) / 2
    return named and codes.max() < len(ids) / 4  # classes that were grouped


def _taken(values: Ids, rows: pa.Array) -> Ids:
    return (values.cast(pa.large_string()) if values.type == pa.string_view() else values).take(rows)
