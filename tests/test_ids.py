from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest

from jemap import JemapError
from jemap.tables import spill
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
