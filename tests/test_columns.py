"""Which columns are taken unasked, from files of every format and from frames."""

import io
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import scipy.sparse
from corpus import assert_same, model, sample

import jemap
from jemap import JemapError
from jemap.io.choosing import Selection
from jemap.io.tables import Tables
from jemap.tables.frames import as_corpus

RNG, SIZE = np.random.default_rng(0), 240
OWNERS = np.arange(SIZE) // 20
IDS = {"speaker": [f"s{n}" for n in OWNERS], "vowel": list("aeiø") * (SIZE // 4)}
NO_MEASUREMENTS = {
    "born": 1900 + 7 * OWNERS,
    "born, mistyped once": 1900 + 7 * OWNERS + (np.arange(SIZE) == 5),
    "site": OWNERS // 6,
    "X": np.arange(SIZE) + 1,
    "X.1": 2 * np.arange(SIZE),
    "nth": np.arange(SIZE) % 20,
    "before filtering": np.sort(RNG.permutation(3 * SIZE)[:SIZE]),
    "before sorting": RNG.permutation(SIZE),
    "rare": np.where(RNG.random(SIZE) < 0.2, RNG.normal(size=SIZE), np.nan),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def frame(names, **more):
    return pd.DataFrame(IDS | {name: RNG.normal(500, 50, SIZE).round() for name in names.split()} | more)


def saved(table, name):
    {".csv": table.to_csv, ".xlsx": table.to_excel, ".parquet": table.to_parquet}[Path(name).suffix](
        name, index=False
    )
    return name


def rows(*paths, **selection):
    return [
        (speaker, label, *x)
        for batch in Tables(paths, Selection(**selection)).tokens()
        for speaker, label, x in zip(
            batch.speakers.to_pylist(), batch.labels.to_pylist(), batch.x.tolist(), strict=True
        )
    ]


@pytest.mark.parametrize(
    ("columns", "features"),
    [
        ("F1 F2 F3 stress t dur B1 B2 B3 F1lobanov F2lobanov F1@20% F2@20%", "F1 F2 F3"),
        ("duration f0 f1 f2", "f0 f1 f2"),
        ("F1_50 F2_50 speech_rate", "F1_50 F2_50"),
        ("F1_t1 F1_t2 F2_t1 F2_t2 rate", "F1_t1 F1_t2 F2_t1 F2_t2"),
        ("norm_F1 norm_F2 cd norm_F1@20% norm_F2@20%", "norm_F1 norm_F2"),
        ("F1(Hz) F2(Hz) F1(Bark) F2(Bark)", "F1(Hz) F2(Hz)"),
        ("mfcc1 mfcc2 delta1 delta2 snr trial t1 t2", "mfcc1 mfcc2 delta1 delta2"),
        ("f1 f2 f9 f10 f11 quality", "f1 f2 f9 f10 f11"),
        ("f1 f2 f9 f10", "f1 f2 f9 f10"),
        ("meanF1 meanF2 bw1 bw2 rater1 rater2", "meanF1 meanF2"),
        ("f0 duration intensity", "f0 duration intensity"),
    ],
)
def test_conventional_names_win(columns, features):
    source = Tables([saved(frame(columns), "t.csv")])
    assert source.columns.features == tuple(features.split())
    assert f"features: {features.replace(' ', ', ')}" in source.describe()


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.xlsx"])
def test_what_is_no_measurement_is_never_taken_unasked(name):
    table = frame("pitch length", **NO_MEASUREMENTS, pressed=(np.arange(SIZE) % 20 > 15) * 1)
    source = Tables([saved(table, name)])
    assert (
        source.columns.features
        == as_corpus(table, table.vowel, table.speaker).features
        == ("pitch", "length", "pressed")
    )
    assert "born (is constant within speakers)" in source.describe()
    assert Tables([name], Selection(features=("site", "X"))).columns.features == ("site", "X")
    assert as_corpus(table[["site", "X"]], table.vowel, table.speaker).features == ("site", "X")


def test_a_conventional_name_does_not_save_such_a_column():
    more = {
        "F5": NO_MEASUREMENTS["rare"],
        "q1": OWNERS,
        "q2": -OWNERS,
        "X.1": np.arange(SIZE),
        "X.2": np.arange(SIZE),
    }
    assert Tables([saved(frame("F1 F2", **more), "t.csv")]).columns.features == ("F1", "F2")


def test_blank_pixels_stay_but_a_files_constants_go():
    table = frame("x1 x2", x0=0, q1=3, q2=4).drop(columns="speaker")
    assert Tables([saved(table, "t.csv")], Selection(("@file",))).columns.features == ("x1", "x2", "x0")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (frame("F1_on F2_on F1_off F2_off"), "any of .*--features F1_on,F2_on$"),
        (frame("ax ay az rating1 rating2"), "--features ax,ay,az,rating1,rating2$"),
        (frame("a b", onset=np.linspace(0, 9, SIZE)), r"\(onset\).*--features a,b$"),
        (frame("", born=OWNERS), "no column holds measurements; 'born' is constant within speakers"),
        (frame("F1 F2", phone="x").rename(columns={"speaker": "who"}), "--speaker who --label vowel$"),
        (
            frame("F1 F2", group="Interviewer", speaker_num=1).rename(columns={"speaker": "file_name"}),
            "file_name,group$",
        ),
    ],
)
def test_a_real_doubt_is_asked_once(table, message):
    with pytest.raises(JemapError, match=message):
        Tables([saved(table, "t.csv")])


LONG = ("praat_utf16_formants.Table", "semicolon_ipa_german.csv")


def test_files_as_their_users_saved_them_need_no_features(shared):
    expected = {
        "fave_buckeye_s01.txt": "F1 F2 F3",
        "fave_buckeye_s03_norm.txt": "norm_F1 norm_F2",
        "ipa_english_vowels.csv": "F1 F2",
        "newfave_KY25A_1_points.csv": "F1 F2 F3",
        "norm_barese_minf2.txt": "F1 F2",
        "praat_utf16_formants.Table": "F1 F2 F3",
        "semicolon_ipa_german.csv": "f1 f2",
    }
    for name, features in expected.items():
        selection = Selection(("@file",), time="none" if name in LONG else None)
        assert Tables([shared / "files" / name], selection).columns.features == tuple(features.split())
    for name in LONG:
        with pytest.raises(JemapError, match="time points"):
            Tables([shared / "files" / name], Selection(("@file",)))


def test_one_name_in_two_folders_is_asked_about():
    for place in ("north/ann", "south/ann"):
        Path(place).mkdir(parents=True)
        saved(frame("F1 F2").drop(columns="speaker"), f"{place}/s1.csv")
    for speaker, two, one in (("@file", "@folder,@file", "s1"), ("@folder", "@parent,@folder", "ann")):
        with pytest.raises(
            JemapError, match=f"two people, give --speaker {two}; .* --speaker {speaker}:anywhere"
        ):
            Tables(["north", "south"], Selection((speaker,)))
        assert {row[0] for row in rows("north", "south", speaker=(f"{speaker}:anywhere",))} == {one}
    assert {row[0] for row in rows(".", speaker=("@parent", "@folder"))} == {"north/ann", "south/ann"}


@pytest.mark.parametrize("speakers", [OWNERS, [["a b", "c/d", "é=", None][n % 4] for n in OWNERS]])
def test_a_partitioned_data_set_is_read_as_pyarrow_reads_it(speakers):
    table = pa.table(frame("F1 F2", speaker=speakers))
    ds.write_dataset(
        table, "set", format="parquet", partitioning=["speaker", "vowel"], partitioning_flavor="hive"
    )
    next(Path("set").rglob("*.parquet")).rename(next(Path("set").rglob("*.parquet")).with_name("000000_0"))
    Path("set/_temporary/0").mkdir(parents=True)
    Path("set/_SUCCESS").touch()
    for name in ("_temporary/0/part-0.parquet", "_draft.parquet"):
        saved(frame("F1 F2"), f"set/{name}")
    found = ds.dataset("set", partitioning="hive").to_table(["speaker", "vowel", "F1", "F2"]).drop_null()
    assert sorted(rows("set")) == sorted(tuple(row.values()) for row in found.to_pylist())


def test_a_workbook_reads_as_its_table_does():
    table, book = frame("F1 F2", speaker=15550001234 + OWNERS), openpyxl.Workbook()
    book.active.append(["speaker", "born"])
    sheet = book.create_sheet("Tokens")
    for row in [["Vowels of the north"], [], list(table), *table.itertuples(index=False)]:
        sheet.append(row)
    sheet.merge_cells("A1:D1")
    sheet.merge_cells("A4:A23")
    book.save("t.xlsx")
    assert (
        rows("t.xlsx")
        == rows("t.xlsx", sheet="tokens")
        == rows("t.xlsx", sheet="2")
        == rows(saved(table, "t.csv"))
    )
    saved(pd.DataFrame({"speaker": ["s0"], "born": [1950]}), "people.xlsx")
    assert rows(".") == rows("t.csv")
    book.copy_worksheet(sheet)
    sheet["C9"] = "12O"
    book.save("t.xlsx")
    for asked, message in (
        (None, "several sheets.*--sheet Tokens"),
        ("x", "no sheet 'x'"),
        ("2", "row 9, column 'F1'"),
    ):
        with pytest.raises(JemapError, match=message):
            rows("t.xlsx", sheet=asked)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("label", ["ø", "Zoë’s", "€", "ɑː ʃ ɪ̈ æ̃"])
@pytest.mark.parametrize("above", [0, 600_000])
def test_encodings(encoding, label, above):
    label = label.encode(encoding, "replace").decode(encoding)
    Path("t.csv").write_text("speaker;label;f\n" + "s;a;1.5\n" * above + f"s;{label};2\n", encoding)
    *_, last = Tables(["t.csv"], Selection(features=("f",))).tokens()
    assert last.labels[-1].as_py() == label


def test_a_stray_byte_does_not_garble_the_rest():
    Path("t.csv").write_bytes("speaker,label,f,note\nJosé,æ,1,caf".encode() + b"\xe9\n")
    with pytest.raises(JemapError, match="is not text in UTF-8"):
        rows("t.csv")


def test_grouped_labels_in_an_array_leave_their_column_out():
    table = NUMBERED.rename(columns={0: "speaker", 1: "vowel"})
    assert as_corpus(table, np.where(table.vowel % 2, "low", "high"), table.speaker).features == ("2", "3")


NUMBERED = pd.DataFrame(np.column_stack([OWNERS, np.arange(SIZE) % 4, RNG.normal(size=(SIZE, 2))]))


@pytest.mark.parametrize(
    "recode",
    [
        lambda ids: ids,
        lambda ids: ids.astype(str),
        lambda ids: ids.to_numpy(),
        lambda ids: [f"number {one}" for one in ids],
        lambda ids: ids.rename("other").astype(int).astype("category"),
        lambda ids: ids // 2,
    ],
)
def test_labels_and_speakers_are_never_features(recode):
    for table in (NUMBERED, NUMBERED.rename(columns=str), NUMBERED.rename(columns={0: "who", 1: "what"})):
        speakers, labels = (recode(table.iloc[:, column]) for column in (0, 1))
        tokens, features, _ = as_corpus(table, labels, speakers)
        np.testing.assert_array_equal(tokens.x, NUMBERED[[2, 3]])
        assert features == ("2", "3")


def test_a_model_finds_numbered_columns_again():
    fitted = jemap.fit(NUMBERED, NUMBERED[1], NUMBERED[0], structure="map")
    x = NUMBERED[[2, 3]].to_numpy()
    for given in (NUMBERED, pd.DataFrame(x)):
        np.testing.assert_array_equal(fitted.transform(given), x)


def test_what_is_masked_is_missing():
    x, labels, speakers = sample()
    first = np.arange(len(x)) == 0
    for masked in (
        np.ma.array(x, mask=np.outer(first, [0, 1, 0])),
        np.ma.masked_equal(np.float32(x), np.float32(x[0, 1])),
    ):
        for given in (masked, list(masked), dict(zip(["F1", "F2", "F3"], masked.T, strict=True))):
            expected = model().adapt(masked.filled(np.nan), labels, speakers).means
            np.testing.assert_allclose(model().adapt(given, labels, speakers).means, expected, rtol=1e-6)
    with pytest.raises(JemapError, match="row 0 has no speaker"):
        model().adapt(x, labels, np.ma.array(speakers, mask=first))
    assert model().tokens(x, np.ma.array(labels, mask=first), speakers).labels.to_pylist() == [
        None,
        *labels[1:],
    ]
    with pytest.raises(JemapError, match="masked"):
        jemap.accumulate(x, np.ma.array(0 * first, mask=first), None, (4,))


def test_other_containers_are_read_or_refused_by_name():
    x, labels, speakers = sample()
    expected, table = model().adapt(x, labels, speakers), pd.DataFrame(x, columns=["F1", "F2", "F3"])
    shares = (labels[:, None] == model().classes).astype(float)
    for form in (scipy.sparse.dok_array, scipy.sparse.coo_matrix, scipy.sparse.lil_array):
        assert_same(model().adapt(form(x), form(shares), speakers), expected)
    assert_same(model().adapt(pa.table(table[["F3", "F1", "F2"]]).to_reader(), labels, speakers), expected)
    with pytest.raises(JemapError, match=r"LazyFrame .* \.collect\(\)"):
        model().adapt(pl.from_pandas(table).lazy(), labels, speakers)
    for odd in (None, 5, "x", iter(x), {1, 2}, {}, {0: [1], 1: [1, 2]}, io.StringIO(), x.view("f8,f8,f8")):
        with pytest.raises(JemapError):
            model().adapt(odd, labels, speakers)
        with pytest.raises(JemapError):
            jemap.fit(odd, labels, speakers)
