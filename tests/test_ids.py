import uuid
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus import model

from jemap import JemapError
from jemap.io.choosing import Selection
from jemap.io.tables import Tables
from jemap.tables import spill
from jemap.tables.inputs import as_ids
from jemap.tables.keys import KeyIndex
from jemap.tables.names import Names


@pytest.mark.parametrize("seed", range(4))
def test_names_number_ids_as_a_dict_does(seed):
    rng, names, expected = np.random.default_rng(seed), Names(), {}
    letters = list("ab0 \0ÿə😀")
    for longest in [1, 3, 12, 2, 40, 5]:
        pool = [
            "".join(letters[i] for i in rng.integers(8, size=rng.integers(longest + 1))) for _ in range(300)
        ]
        batch = [pool[i] for i in rng.integers(len(pool), size=1000)]
        assert names.find(pa.array(batch)).tolist() == [expected.get(text, -1) for text in batch]
        numbers = [expected.setdefault(text, len(expected)) for text in batch]
        assert names.add(pa.array(batch)).tolist() == numbers
    assert names.take(np.arange(len(names))).to_pylist() == list(expected)


def test_keys_keep_their_numbers_as_the_table_grows():
    keys = np.random.default_rng(0).integers(90_000, size=(200_000, 1)).astype(np.uint64) << np.uint64(40)
    index, expected = KeyIndex(), {}
    numbers = [expected.setdefault(key, len(expected)) for key in keys[:, 0].tolist()]
    assert index.add(keys).tolist() == numbers
    assert index.find(keys).tolist() == numbers
    assert (index.find(keys + np.uint64(1)) == -1).all()


@pytest.mark.parametrize(("low", "dtype"), [(-128, np.int8), (2**63 - 256, np.int64), (-(2**63), np.int64)])
def test_many_integers_in_a_short_range_are_numbered_as_a_dict_does(low, dtype):
    ids, expected = (low + 5 * np.random.default_rng(0).integers(52, size=5000)).astype(dtype), {}
    numbers = [expected.setdefault(one, len(expected)) for one in ids.tolist()]
    names = Names()
    assert names.add(pa.array(ids)).tolist() == names.find(pa.array(ids)).tolist() == numbers
    assert names.take(np.arange(len(names))).to_pylist() == list(expected)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda ids: pa.array(ids, pa.large_string()),
        lambda ids: pa.array(ids, pa.string_view()),
        lambda ids: pa.chunked_array([ids[:3], [], ids[3:]], pa.string()),
        lambda ids: pa.array(["unused", *ids])[1:],
        lambda ids: pa.array(["unused", "a", *ids]).dictionary_encode()[2:],
        lambda ids: pa.array([*map(str, range(50)), *ids]).dictionary_encode()[50:],
    ],
)
def test_every_arrow_layout_gives_the_same_numbers(wrap):
    names = Names()
    assert names.add(wrap(["b", None, "a", "b"] * 5)).tolist() == [0, -1, 1, 0] * 5
    assert len(names) == 2


def test_integers_stay_integers_until_they_meet_text():
    names = Names(pa.array([7, -1], pa.int8()))
    assert names.find(pa.array(["7", "007"])).tolist() == [0, -1]
    assert names.take(np.arange(2)).to_pylist() == [7, -1]
    names.add(pa.array(["x"]))
    assert names.take(np.arange(3)).to_pylist() == ["7", "-1", "x"]
    assert Names(pa.array([2**64 - 1], pa.uint64())).take(np.arange(1)).to_pylist() == [2**64 - 1]


def test_an_endless_id_is_refused():
    with pytest.raises(JemapError, match="longer than 1024 bytes"):
        Names(pa.array(["x" * 2000]))


@pytest.mark.parametrize("memory", [0, 4000, 1 << 20])
def test_regrouping_keeps_speakers_whole_and_restores_the_order(memory):
    rng, seen = np.random.default_rng(0), []
    batches = [(rng.integers(40, size=size), rng.normal(size=(size, 2))) for size in (100, 0, 1, 300)]
    with closing(spill.Shelf(memory)) as shelf:
        regrouper = spill.Regrouper(shelf)
        for batch in batches:
            regrouper.add(*batch)
        for owners, x in regrouper.groups():
            seen.append(np.unique(owners))
            regrouper.answer(x + owners[:, None], x[:, :0])
        for (owners, x), (answer, _) in zip(batches, regrouper.answers(), strict=True):
            np.testing.assert_array_equal(answer, x + owners[:, None])
    assert np.concatenate(seen).tolist() == list(range(40))
    assert (len(seen) == 1) == (memory == 1 << 20)


LONG, KEY = 15550001234, uuid.UUID("12345678-9abc-4ef0-9234-56789abcdef0")


def speakers_in(tmp_path, column, **selection):
    """As a command reads them: from Parquet, or from text if they are given as its lines."""
    if isinstance(column, str):
        (path := tmp_path / "t.csv").write_text(
            "f,label,speaker\n" + "".join(f"1,a,{one}\n" for one in column.split())
        )
    else:
        pq.write_table(
            pa.table({"speaker": column, "label": ["a"] * len(column), "f": [1.0] * len(column)}),
            path := tmp_path / "t.pq",
        )
    return [
        str(one)
        for batch in Tables([path], Selection(**selection)).tokens()
        for one in batch.speakers.to_pylist()
    ]


@pytest.mark.parametrize(
    ("value", "kinds"),
    [
        (LONG, [pa.int64(), pa.uint64(), pa.float64(), pa.decimal128(20, 0), pa.decimal128(20, 2)]),
        (2**24 - 1, [pa.int32(), pa.float32()]),
        (10**30 + 1, [pa.decimal128(38, 0)]),
        (KEY, [pa.uuid(), pa.binary(16)]),
        ("Zoë", [pa.binary(), pa.large_string()]),
    ],
)
def test_an_id_is_the_same_in_every_type_that_can_hold_it(tmp_path, value, kinds):
    columns = [pa.array([value.bytes if value == KEY else value, None], kind) for kind in kinds]
    for column in columns:
        assert speakers_in(tmp_path, column) == [str(value)]
    lists = [[value, None], [value, np.nan], np.array([value, None]), pd.Series([value, None])]
    for column in [
        *columns,
        *lists,
        *(column.dictionary_encode() for column in columns if column.type != pa.uuid()),
    ]:
        assert Names(pa.array([str(value)])).find(as_ids(column, "speakers")).tolist() == [0, -1]
    assert value in model().adapt([[1, 2, 3]], "e", str(value))


@pytest.mark.parametrize("column", [np.array([1, 2.0**53]), np.float32([1, 2**24]), np.array([1, np.inf])])
def test_an_id_that_may_have_lost_digits_is_refused(tmp_path, column):
    with pytest.raises(JemapError, match=r"t.pq, row 2, column 'speaker': .* lost digits"):
        speakers_in(tmp_path, column)
    with pytest.raises(JemapError, match=r"speakers, row 1: .* lost digits"):
        as_ids(column, "speakers")


def test_ids_that_were_floats_before_they_were_text(tmp_path):
    assert (
        speakers_in(tmp_path, f"{LONG}.0 -7.0 0.0 007.0 1.10 v1.0 1e3")
        == f"{LONG} -7 0 007.0 1.10 v1.0 1e3".split()
    )
    assert speakers_in(tmp_path, "7.0 8.0", known=(Names(pa.array(["7.0"])).has, None)) == ["7.0", "8"]
    for rounded in ("1.23457E+15", "1.5550001234e+16", "9007199254740992.0"):
        with pytest.raises(JemapError, match=r"row 3, column 'speaker': .* lost digits"):
            speakers_in(tmp_path, f"1 {rounded}")
