import errno
import os
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import refused
from corpus import IDS, assert_same, contents, model, sample

import jemap
from jemap import JemapError
from jemap.io import rows, sealed, store
from jemap.io.atomic import replacing
from jemap.report import Report

VERSION_1 = Path(__file__).parent / "format_1"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "GROUP_SPEAKERS", 3)
    return tmp_path / "stored.jemap"


@pytest.mark.parametrize("form", ["dense", "factor"])
def test_a_model_comes_back_bit_for_bit(path, form):
    projection = np.asfortranarray(np.random.default_rng(0).normal(size=(5, 3)))
    columns, report = (
        jemap.Columns(tuple("abcdə"), ("site", "who"), "vowel"),
        Report(True, 3, 1.5, 2, 9, ("a",)),
    )
    saved = jemap.Model(model(form).prior, [3, 1, 20, -4], [1, 2, 3, 1], columns, "bark", projection, report)
    saved.save(path)
    loaded = jemap.load(path)
    assert (loaded.classes.tolist(), loaded.columns, loaded.scale, loaded.report) == (
        [3, 1, 20, -4],
        columns,
        "bark",
        report,
    )
    np.testing.assert_equal(tuple(loaded.prior), tuple(saved.prior))
    np.testing.assert_equal((loaded.projection, loaded.class_probs), (projection, saved.class_probs))
    with pytest.raises(JemapError, match="holds a model"):
        jemap.load(path, speakers=["a"])


@pytest.mark.parametrize("integers", [False, True])
def test_profiles_come_back_whole_or_in_part(path, integers):
    x, labels, speakers = sample()
    speakers = np.unique(speakers, return_inverse=True)[1] if integers else speakers
    saved = model().adapt(x, labels, speakers, weights=speakers != speakers[0])
    saved.save(path)
    ids, loaded = saved.speakers.tolist(), jemap.load(path)
    assert loaded.speakers.tolist() == ids
    np.testing.assert_equal(contents(loaded), contents(saved))
    some = jemap.load(path, speakers=[ids[7], ids[1], -9 if integers else "nobody"])
    assert_same(some, {speaker: contents(saved)[speaker] for speaker in (ids[1], ids[7])})
    assert store.describe(path)[1:] == (len(ids), saved.tokens, 2)


def test_no_speakers_are_still_profiles(path):
    jemap.Profiles(model()).save(path)
    assert len(jemap.load(path)) == len(jemap.load(path, speakers=[])) == 0


def test_one_speaker_reads_one_row_group(path, monkeypatch):
    model().adapt(*sample()).save(path)
    read, row_group = [], sealed.Reader.row_group
    monkeypatch.setattr(sealed.Reader, "row_group", lambda self, i: read.append(i) or row_group(self, i))
    assert jemap.load(path, speakers="Zoë").speakers.tolist() == ["Zoë"]
    assert len(read) == 1 < pq.ParquetFile(path).num_row_groups


def test_any_parquet_reader_sees_the_heard_classes(path):
    saved = model().adapt(*sample())
    saved.save(path)
    for row in pq.read_table(path).to_pylist():
        totals = contents(saved)[row["speaker"]]
        heard = np.flatnonzero(totals[:, 0])
        assert np.frombuffer(row["classes"], "<i4").tolist() == heard.tolist()
        np.testing.assert_array_equal(np.frombuffer(row["totals"], "<f8").reshape(-1, 4), totals[heard])


def test_nothing_of_a_deleted_speaker_is_saved(path, tmp_path):
    data = sample()
    profiles = model().adapt(*data)
    profiles.save(path)
    traces = [IDS[-1].encode(), struct.pack("<d", contents(profiles)[IDS[-1]][0, 1])]
    assert all(trace in path.read_bytes() for trace in traces)
    profiles.delete(IDS[-1])
    profiles.save(path)
    assert not any(trace in path.read_bytes() for trace in traces)
    model().adapt(*data.part(data.speakers != IDS[-1])).save(tmp_path / "never.jemap")
    assert path.read_bytes() == (tmp_path / "never.jemap").read_bytes()


def test_every_altered_byte_and_every_truncation_is_refused_by_name(path):
    model().adapt(*sample().part(slice(6))).save(path)
    whole = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for position, byte in enumerate(whole):
            os.pwrite(file.fileno(), bytes([byte ^ 1 << position % 8]), position)
            with pytest.raises(JemapError, match=path.name):
                jemap.load(path)
            os.pwrite(file.fileno(), bytes([byte]), position)
        assert len(jemap.load(path)) > 3
        for size in reversed(range(len(whole))):
            file.truncate(size)
            with pytest.raises(JemapError, match=path.name):
                jemap.load(path)


def test_other_files_are_refused_by_name(path, monkeypatch):
    with pytest.raises(JemapError, match=f"cannot read .*{path.name}: No such file"):
        jemap.load(path)
    with pytest.raises(JemapError, match="cannot read"):
        jemap.load(path.parent)
    pq.write_table(pa.table({"speaker": ["a"]}), path)
    with pytest.raises(JemapError, match=f"{path.name} is not a jemap"):
        jemap.load(path)
    path.unlink()
    with monkeypatch.context() as future:
        future.setattr(sealed, "VERSION", 3)
        model().save(path)
    with pytest.raises(JemapError, match=f"{path.name} has format version 3"):
        jemap.load(path)


def test_a_full_disk_leaves_the_old_file(path, monkeypatch):
    jemap.Profiles(model()).save(path)
    old, write = path.read_bytes(), sealed._Sink.write

    def failing(self, data):
        if self.file.tell() > 300 and hasattr(self.file, "name"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(self, data)

    monkeypatch.setattr(sealed._Sink, "write", failing)
    with pytest.raises(JemapError, match=f"{path.name}: No space left"):
        model().adapt(*sample()).save(path)
    assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


def test_replacing_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with replacing(link) as file:
        file.write(b"new")
    assert link.is_symlink() and target.read_text() == "new" and target.stat().st_mode & 0o777 == 0o600


DYING = """
import os, signal, sys, jemap
from jemap.io import sealed
profiles = jemap.load(sys.argv[1])
profiles.decay(0.5)
name = sys.argv[2]
owner = os if name == "replace" else sealed.Writer
original = getattr(owner, name)
setattr(owner, name, lambda *args: (original(*args), os.kill(os.getpid(), signal.SIGKILL)))
profiles.save(sys.argv[1])
"""


@pytest.mark.parametrize(("moment", "weight"), [("row_group", 1), ("seal", 1), ("replace", 0.5)])
def test_a_killed_writer_leaves_the_old_file_or_the_new(path, moment, weight):
    model().adapt(*sample()).save(path)
    assert subprocess.run([sys.executable, "-c", DYING, path, moment]).returncode == -signal.SIGKILL
    assert_same(jemap.load(path), model().adapt(*sample(), weights=weight))


ADDING = """
import sys, jemap
from jemap.io.atomic import locked
for _ in range(15):
    with locked(sys.argv[1]):
        profiles = jemap.load(sys.argv[1])
        profiles.update([[1, 2, 3]], "e", "ann")
        profiles.save(sys.argv[1])
"""


def test_two_processes_adding_to_one_file_lose_nothing(path):
    jemap.Profiles(model()).save(path)
    processes = [subprocess.Popen([sys.executable, "-c", ADDING, path]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert jemap.load(path).tokens == 30


def test_files_of_format_version_1_still_open():
    """One log feature: μ0 = (0, 2), S0 = [[1, ½], [½, 1]], S_k = 1. Ann said one "i", at e²."""
    stored = jemap.load(VERSION_1 / "model.jemap")
    assert (stored.classes.tolist(), stored.class_probs.tolist(), stored.scale) == (
        ["i", "ə"],
        [0.25, 0.75],
        "log",
    )
    assert stored.columns == jemap.Columns(("F1",), ("speaker",), "vowel")
    assert stored.report[:5] == (True, 7, 10.0, 2, 4)
    assert stored.prior.cov.tolist() == [[1, 0.5], [0.5, 1]]
    profiles = jemap.load(VERSION_1 / "profiles.jemap")
    assert profiles.speakers.tolist() == ["Ann", "a speaker with a long id"]
    assert profiles.counts.tolist() == [[1, 0], [2, 0.5]]
    for speaker in profiles.speakers:
        assert speaker in jemap.load(VERSION_1 / "profiles.jemap", speakers=[speaker])
    np.testing.assert_allclose(profiles.live("Ann").means, [[1], [2.5]])
    assert stored.scoring == profiles.model.scoring == "exact"


def test_files_of_format_version_2_open():
    """The same model and profiles, scored by the table."""
    for name in ("model", "profiles"):
        old, new = (jemap.load(VERSION_1.with_name(f"format_{n}") / f"{name}.jemap") for n in (1, 2))
        if name == "profiles":
            assert_same(new, old)
            old, new = old.model, new.model
        np.testing.assert_equal(tuple(new.prior), tuple(old.prior))
        assert (new.scoring, new.columns, new.report) == ("table", old.columns, old.report)


def test_a_file_of_format_version_2_knows_what_went_into_it(tmp_path):
    folder = VERSION_1.with_name("format_2")
    assert "already holds" in refused(
        "adapt", folder / "with_files.jemap", folder / "tokens.csv", "-o", tmp_path / "p"
    )
