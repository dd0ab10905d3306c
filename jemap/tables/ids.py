"""The one rule for what a speaker's id or a label is, whatever type or file it came in.

An id is its text. A whole number is its digits and a UUID its usual spelling. A number that may have lost digits is
refused.
"""

import uuid
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jemap.errors import JemapError
from jemap.tables import arrow

Where = Callable[[int], str]  # names a row, for a message
Knows = Callable[[pa.Array], np.ndarray]  # whether each id has been met before

_ADVICE = (
    "Keep ids as text or integers from the start, as with dtype=str in pandas, or Text cells in a spreadsheet"
)
_FLOAT_TEXT = r"^-?(0|[1-9]\d*)\.0$"
_ROUNDED_TEXT = r"^-?(\d([.,]\d+)?[eE]\+\d\d+|[1-9]\d{16,}\.0|9\d{15}\.0)$"


def canonical(values: pa.Array, where: Where) -> pa.Array:
    """Strings, integers or Booleans, perhaps as a dictionary, and null where an id is missing."""
    kind, types = values.type, pa.types
    if types.is_dictionary(kind):
        plain = _is_plain(kind.value_type) and not values.dictionary.null_count
        return values if plain else canonical(values.dictionary_decode(), where)
    if _is_plain(kind):
        return values
    if types.is_floating(kind):  # what pandas makes of integers once one is missing
        return _whole(arrow.to_numpy(values, np.nan), where)
    if kind in (pa.uuid(), pa.binary(16)):
        encoded = (values.storage if kind == pa.uuid() else values).dictionary_encode()
        spelled = [str(uuid.UUID(bytes=one)) for one in encoded.dictionary.to_pylist()]
        return arrow.from_list(spelled).take(encoded.indices)
    if types.is_timestamp(kind):  # which may name a session, and must not depend on its unit
        spelled_out = values.cast(pa.timestamp("us", kind.tz), safe=False).cast(pa.string())
        return pc.replace_substring_regex(spelled_out, r" 00:00:00\.0{6}$|\.0{6}", "")
    try:
        return (values.cast(pa.decimal256(76, 0)) if types.is_decimal(kind) else values).cast(pa.string())
    except pa.ArrowException as error:
        raise JemapError(
            f"{where(0)} and after: ids must be strings or integers, not these of type {kind}"
        ) from error


def from_text(texts: pa.Array, known: Knows | None, where: Where) -> pa.Array:
    """Ids from a text file, where a program that held them as floats wrote `7.0` or `1.23457E+15`.

    One that is `known` just as it is written stays so.
    """
    data = arrow.to_bytes(texts)[0].tobytes()
    if b"+" not in data and not (b"." in data and pc.any(pc.ends_with(texts, ".0")).as_py()):
        return texts
    new = np.ones(len(texts), bool) if known is None else ~known(texts)
    for row in np.flatnonzero(new & arrow.to_numpy(pc.match_substring_regex(texts, _ROUNDED_TEXT)))[:1]:
        raise JemapError(f"{where(row)}: the id {texts[row].as_py()} may have lost digits. {_ADVICE}")
    floats = arrow.from_numpy(new & arrow.to_numpy(pc.match_substring_regex(texts, _FLOAT_TEXT)))
    return pc.if_else(floats, pc.utf8_slice_codeunits(texts, 0, -2), texts)


def _is_plain(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or kind in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.bool_(),
        pa.null(),
    )


def _whole(numbers: np.ndarray, where: Where) -> pa.Array:
    present, exact = ~np.isnan(numbers), 2 ** (np.finfo(numbers.dtype).nmant + 1)
    numbers = np.where(present, numbers, 0)
    for row in np.flatnonzero((numbers != numbers.round()) | (np.abs(numbers) >= exact))[:1]:
        if abs(numbers[row]) < exact:
            raise JemapError(f"{where(row)}: ids must be strings or integers, not {numbers[row]}")
        raise JemapError(
            f"{where(row)}: the id {numbers[row]:.0f} may have lost digits as a {numbers.dtype}. {_ADVICE}"
        )
    return arrow.from_numpy(numbers.astype(np.int64), present)
