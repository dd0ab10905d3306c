"""Reading and writing tables."""

import csv
import gzip
import io
import os
import re
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jemap.errors import JemapError
from jemap.io import parquet, text
from jemap.io.choosing import Selection
from jemap.io.cost_table import read_costs
from jemap.io.tables import Tables
from jemap.io.writing import write_table
from jemap.tables.tokens import Columns
from jemap.threads import ahead, in_parallel

CLEAN = "speaker,label,f1,f2\n007,ə,240.5,2280\n7,E,-390,2e3\nNA,e,0.125,980\nAnn Lee,NA,700,1100.75\n"
EXPECTED = [
    ("007", "ə", 240.5, 2280),
    ("7", "E", -390, 2000),
    ("NA", "e", 0.125, 980),
    ("Ann Lee", "NA", 700, 1100.75),
]


def listed(source):
    return [
        (speaker, label, *x)
        for batch in source.tokens()
        for speaker, label, x in zip(
            batch.speakers.to_pylist(), batch.labels.to_pylist(), batch.x.tolist(), strict=True
        )
    ]


@pytest.fixture
def tables(tmp_path):
    def opened(content, name="t.csv", **selection):
        if isinstance(content, dict):
            pq.write_table(pa.table(content), tmp_path / (name := "t.parquet"))
        else:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Tables([tmp_path / name], Selection(**selection))

    return opened


def each_line(template, start=0):
    lines = CLEAN.splitlines()
    return "\n".join(lines[:start] + [template.format(line) for line in lines[start:]]) + "\n"


QUOTED = re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN)
FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": QUOTED.replace(".", ","),
    "spaces between columns": QUOTED.replace(",", "  "),
    "title": "Vowels, 2020, second try\n\n" + CLEAN.replace(",", "\t"),
    "title as wide as the table": "Vowels,of,the,north\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": each_line("{}\n\n,,,\n  "),
    "row names": each_line("1,{}", start=1).replace("speaker", ",speaker"),
    "trailing delimiters": each_line("{},"),
    "trailing delimiters below the header": each_line("{},", start=1),
    "stray spaces": each_line(" {} ").replace(",", " , "),
    "no-break spaces": CLEAN.replace(",", "\N{NO-BREAK SPACE},"),
    "spaces around quotes": QUOTED.replace(",", " , "),
    "remarks on several lines": each_line('{},"so,\n""so"""', start=1).replace("f2", "f2,remark"),
    "minus sign": CLEAN.replace("-", "−"),
    "upper-case header": CLEAN.replace("speaker,label,f1,f2", "SPEAKER,Label,F1,F2"),
    "no final newline": CLEAN.rstrip(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16 le": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode("utf-16-le"),
    "utf-16 be": ("\ufeff" + CLEAN).encode("utf-16-be"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_file(tables, form):
    source = tables(FORMS[form])
    assert listed(source) == EXPECTED
    assert source.left_out.total() == 0


@pytest.mark.parametrize("seed", range(6))
def test_blocks_may_end_anywhere(tables, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(text, "BLOCK_BYTES", int(rng.integers(300, 700)))
    names = ["a", "ə", "x,y", 'say "ah"', "two\nlines", "007"] if seed % 2 else ["a", "ə", "007"]
    rows = [("s", "a", 1.5)] * 5
    rows += [(*map(str, rng.choice(names, 2)), float(rng.normal())) for _ in range(300)]
    content = io.StringIO()
    csv.writer(content).writerows([("speaker", "label", "f"), *rows])
    assert listed(tables(content.getvalue().encode("utf-16" if seed > 3 else "utf-8"))) == rows


def test_a_quotation_mark_in_a_praat_table_swallows_no_rows(tables):
    rows = "s\ta\tplain\t1\n" * 300 + 's\ta\t"stressed\t2\ns\ta\tplain\t3\ns\ta\t"again\t4\n'
    assert [row[2] for row in listed(tables("speaker\tlabel\tword\tf\n" + rows))][-4:] == [1, 2, 3, 4]


def test_a_pipe_and_a_compressed_file(tables, tmp_path):
    assert listed(tables(gzip.compress(CLEAN.encode()), "t.csv.gz")) == EXPECTED
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[CLEAN.encode()], daemon=True).start()
    assert listed(Tables([pipe])) == EXPECTED


def test_missing_values_are_counted(tables):
    source = tables(CLEAN + "a,b,,1\na,b,--undefined--,NA\na,b,1,?\na,,1,2\n,b,1,2\n")
    np.testing.assert_equal(listed(source), [*EXPECTED, ("a", "b", np.nan, 1), ("a", "b", 1, np.nan)])
    assert source.left_out == {"with no features": 1, "with no label": 1, "with no speaker": 1}
    assert source.lacking == {"f1": 1, "f2": 1}


def test_a_row_with_only_an_unused_cell_is_not_blank(tables):
    source = tables("label,word,f\na,x,1\n,y,\n,,\nb,z,2\n", speaker=("@file",), labels="optional")
    assert [rows.usable.tolist() for rows in source.rows()] == [[True, False, True]]


def test_a_feature_that_starts_out_empty_is_kept(tables):
    assert tables("speaker,label,f0,f1\n" + "s,a,,1\n" * 300 + "s,a,2,1\n" * 400).columns.features == (
        "f0",
        "f1",
    )


@pytest.mark.parametrize("above", [0, 1, 500])
@pytest.mark.parametrize("cell", ["12O", "1.2.3", "inf", "about 5", "1_000"])
def test_a_typo_is_named_by_file_row_and_column(tables, monkeypatch, above, cell):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1000)
    content = "Title\n\nspeaker,label,f1,f2\n" + "s,a,1,2\n" * above + f"\ns,a,1,{cell}\ns,a,1,2\n"
    with pytest.raises(JemapError, match=rf"t\.csv, row {above + 5}, column 'f2'"):
        listed(tables(content))


@pytest.mark.parametrize(
    ("content", "selection", "message"),
    [
        ("", {}, "t.csv is empty"),
        ("speaker,label,f\n", {}, "no rows below its header"),
        (CLEAN.encode("utf-16-le"), {}, "not text in UTF-8"),
        (b"speaker,label,f\nZo\x81,a,1\n", {}, "not text in UTF-8"),
        (CLEAN + "s,a,1\n", {}, "row 6: the header in row 1 has 4 columns, and this row has 3"),
        (CLEAN + "s,a,1,2,3\n", {}, "row 6: .* this row has 5"),
        (CLEAN + 's,"a,1,2\ns,a,1,2\n', {}, "row 6: a quotation mark"),
        (CLEAN.replace("-390", "0"), {"scale": "log"}, "row 3, column 'f1': the value is 0, but the log"),
        ("speaker\tlabel\tf\ns\ta\t1,234\ns\ta\t980\n", {}, "could mark decimals or thousands"),
        ("speaker;label;f\ns;a;1.234\ns;a;980\n", {}, "could mark decimals or thousands"),
        ("speaker;label;f\ns;a;1,5\ns;a;2,5\ns;a;1.234\n", {}, "row 4, column 'f'"),
        ("speaker,label,f,g\ns,a,1,240 Hz\n", {}, "row 2, column 'g'"),
        ("speaker,label,f,F\ns,a,1,2\n", {"features": ("f", "ｆ")}, "2 columns named"),
        (CLEAN, {"features": ("f3",)}, "no column 'f3'; its columns are speaker, label, f1, f2"),
        (CLEAN, {"label": "f1", "features": ("f1",)}, "both a feature and"),
        ("who,label,f\ns,a,1\n", {}, "who, label, f.*--speaker @file"),
        ("speaker,vowel,phone,f\ns,a,b,1\n", {}, "the label could be vowel or phone"),
        ("speaker,label,time,u,v\ns,a,1,2,3\n", {}, r"\(time\).*--features u,v"),
        ("speaker,label,f\n1,a,1\n", {"speaker": ("@file",)}, r"\(speaker\).*--features f"),
        ({"speaker": ["s"], "label": ["a"], "e": [1], "f": ["1O"]}, {}, "'f' holds string"),
        (
            {"speaker": ["s"] * 2, "label": ["a"] * 2, "v": [[1, 2], [3]]},
            {},
            "row 2, column 'v': a list of 1",
        ),
        ({"speaker": ["s"], "label": ["a"], "v": [[1, 2]]}, {"usual": Columns(("v[0]",))}, "'v' has 2"),
    ],
)
def test_bad_tables_are_refused_with_the_cause(tables, content, selection, message):
    with pytest.raises(JemapError, match=message):
        listed(tables(content, **selection))


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet"])
def test_a_truncated_file_is_refused_by_name(tmp_path, name):
    rows = pa.table({"speaker": ["s"] * 999, "label": ["a"] * 999, "f": np.arange(999.0)})
    write_table(rows.to_reader(), path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(JemapError, match=f"cannot read .*{name}"):
        listed(Tables([path]))


def test_choosing_columns(tables):
    content = "site,Speaker ID,vowel,c1,c2,dur\na/b,c,i,1,2,3\na,b/c,u,4,5,6\na,b,y,7,8,9\n"
    source = tables(content, speaker=("site", "speaker_id"), features=("dur", "C*"), classes=("i", "u"))
    assert source.columns[:3] == (("dur", "c1", "c2"), ("site", "Speaker ID"), "vowel")
    assert listed(source) == [("a\\/b/c", "i", 3, 1, 2), ("a/b\\/c", "u", 6, 4, 5)]


def test_features_follow_the_models_order(tables):
    source = tables(CLEAN, features=("f1", "f2"), usual=Columns(("F2", "F1")))
    assert listed(source)[0][2:] == (2280, 240.5)


def test_a_folder_of_mixed_formats(tmp_path):
    (tmp_path / "north").mkdir()
    (tmp_path / "north/ann.tsv.gz").write_bytes(gzip.compress(b"vowel\tF1\tF2\ni\t1\t2\n"))
    pq.write_table(pa.table({"f2": [4], "f1": [3], "Vowel": ["u"]}), tmp_path / "north/bob.parquet")
    (tmp_path / "north/notes.md").write_text("not a table")
    (tmp_path / "north/._ann.csv").write_bytes(b"\0\5")
    source = Tables([tmp_path, tmp_path / "north/bob.parquet"], Selection(speaker=("@folder", "@file")))
    assert listed(source) == [("north/ann", "i", 1, 2), ("north/bob", "u", 3, 4)]


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float32()), pa.large_list(pa.int16()), pa.list_(pa.float64(), 2)]
)
def test_parquet_list_columns(tables, monkeypatch, kind):
    monkeypatch.setattr(parquet, "BATCH_VALUES", 14)
    lists = pa.array([[1, 2], [0, None], [3, 4], None, [5, 6]], kind)
    labels = pa.array([" a", "b", "'=c", "d", "e"]).dictionary_encode()
    table = {"user_id": [1, 2, 3, 4, 5], "label": labels, "v": lists, "w": [7, 0, 8, 0, 9]}
    assert tables(table).columns.features == ("v[0]", "v[1]")
    source = tables(table, features=("v", "w"))
    assert source.columns.features == ("v[0]", "v[1]", "w")
    assert listed(source)[::2] == [(1, " a", 1, 2, 7), (3, "'=c", 3, 4, 8), (5, "e", 5, 6, 9)]
    np.testing.assert_equal(listed(source)[1::2], [(2, "b", 0, np.nan, 0), (4, "d", np.nan, np.nan, 0)])


FORMULAS = ["=1+1", "+A1", "-x", "@SUM(A1)", "'=already", '=a,"b"']
PLAIN = ["007", "1e3", "-1", "+2.5", "@", "-", "'a", "a=b", "$x$", "[bold]", "NA", "a,b", "ə"]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.csv.gz", "out.parquet"])
def test_ids_come_back_as_they_were_written(tmp_path, name):
    ids = FORMULAS + PLAIN
    rows = pa.table({"speaker": ids, "label": pa.array(ids).dictionary_encode(), "f": [0.1] * len(ids)})
    write_table(rows.to_reader(max_chunksize=3), tmp_path / name)
    assert listed(Tables([tmp_path / name])) == [(each, each, 0.1) for each in ids]


def test_only_formulas_are_escaped(tmp_path):
    write_table(pa.table({"=name": FORMULAS + PLAIN}).to_reader(), path := tmp_path / "out.csv")
    written = [row[0] for row in csv.reader(io.StringIO(path.read_text("utf-8")))]
    assert written == ["'" + each for each in ["=name", *FORMULAS]] + PLAIN


@pytest.mark.parametrize(
    "content",
    [
        ",a,b\na,0,1.5\nb,2,0\n",
        "Costs\n\ndecision;b;a\nb;0;2\n\na;1,5;0\n",
        "b,a,decision,remark\n1.5,0,a,dear\n0,2,b,\n",
    ],
)
def test_cost_tables(tmp_path, content):
    (path := tmp_path / "costs.csv").write_text(content)
    assert read_costs(path) == {"a": {"a": 0, "b": 1.5}, "b": {"a": 2, "b": 0}}


def test_a_cost_table_of_digits(tmp_path):
    (path := tmp_path / "costs.csv").write_text(",0,1\n0,0,1\n1,2,0\nundecidable,3,4\n")
    assert read_costs(path) == {"0": {"0": 0, "1": 1}, "1": {"0": 2, "1": 0}, "undecidable": {"0": 3, "1": 4}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (",a,b\na,0,1\nb,,0\n", "row 3, column 'a': the cost is missing"),
        (",a,b\na,0,1\nb,1,x\n", "row 3, column 'b': 'x' is not a number"),
        (",a,b\na,0,1\na,1,0\n", "2 rows for 'a'"),
        ("decision,a,b\na,0,1,5\nb,1,0\n", "a true class above it"),
    ],
)
def test_bad_cost_tables(tmp_path, content, message):
    (path := tmp_path / "costs.csv").write_text(content)
    with pytest.raises(JemapError, match=message):
        read_costs(path)


@pytest.mark.parametrize("through", [ahead, lambda items: in_parallel(abs, items)])
def test_reading_ahead_keeps_order_and_does_not_run_away(through):
    items = iter(range(1000))
    stream = through(items)
    assert [next(stream) for _ in range(3)] == [0, 1, 2]
    stream.close()
    assert next(items) < 20


# Each file's encoding, delimiter, lines above the header, speaker column, label column and features.
USERS_FILES = {
    "fave_buckeye_s01.txt": ("utf-8", "\t", 0, "name", "vowel", "F1 F2 F3 F2@80%"),
    "fave_buckeye_s03.txt": ("utf-8", "\t", 0, "name", "vowel", "F1 F2"),
    "fave_buckeye_s01_norm.txt": ("utf-8", "\t", 2, None, "vowel", "norm_F1 norm_F2"),
    "fave_buckeye_s03_norm.txt": ("utf-8", "\t", 2, None, "vowel", "norm_F1 norm_F2@80%"),
    "newfave_KY25A_1_points.csv": ("utf-8", ",", 0, "group", "label", "F1 F2"),
    "norm_barese_finf6.txt": ("utf-8", "\t", 0, "speaker_id", "vowel_id", "F1 F2 F3"),
    "norm_barese_minf2.txt": ("utf-8", "\t", 0, "speaker_id", "vowel_id", "F1 F2"),
    "praat_nigerian_undefined.csv": ("utf-8", ",", 0, None, "phoneme", "F0 F1 F2"),
    "praat_utf16_formants.Table": ("utf-16", ",", 0, None, "vowel", "F1 F2 F3"),
    "praat_utf16_tabs.tsv": ("utf-16", "\t", 0, None, "intervalname", "F1 F2 F3"),
    "semicolon_ipa_german.csv": ("utf-8", ";", 0, None, "phone", "f1 f2"),
    "ipa_english_vowels.csv": ("utf-8", ",", 0, "SPEAKER", "VOWEL", "F1 F2"),
}


@pytest.mark.parametrize("name", USERS_FILES)
def test_files_as_their_users_saved_them(shared, name):
    encoding, delimiter, above, speaker, label, features = USERS_FILES[name]
    path, features = shared / "files" / name, features.split()
    rows = [
        (
            row[speaker] if speaker else path.stem,
            row[label],
            *(float(row[each].replace("--undefined--", "") or "nan") for each in features),
        )
        for row in csv.DictReader(path.read_text(encoding).splitlines()[above:], delimiter=delimiter)
    ]
    expected = [row for row in rows if row[1] and not np.isnan(row[2:]).all()]
    selection = Selection(
        () if speaker else ("@file",), features=tuple(map(str.lower, features)), time="none"
    )
    assert len(expected) > 10
    np.testing.assert_equal(listed(Tables([path], selection)), expected)


def test_corpora_need_no_options(shared):
    paths = list((shared / "data").glob("*.csv*"))
    assert paths
    for path in paths:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            _, _, *features = file.readline().strip().split(",")
        if "f1" in features:
            features = [name for name in features if re.fullmatch(r"f\d", name)]
        assert Tables([path]).columns[:3] == (tuple(features), ("speaker",), "label")
