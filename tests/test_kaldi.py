"""Kaldi archives, against kaldi-native-io and against Kaldi's own programs."""

import gzip
from pathlib import Path
from types import SimpleNamespace

import kaldi_native_io as native
import numpy as np
import pytest
from commands import CENTRES, refused, run, table

import jemap
from bench import kaldi as peer
from jemap.errors import JemapError
from jemap.io.kaldi import Archives, entries, source


@pytest.fixture(scope="module")
def kaldi():
    if (folder := peer.find_kaldi()) is None:
        pytest.skip(f"Kaldi is not on PATH; {peer.INSTALL}")
    return folder


def write(writer, specifier, values):
    with writer(specifier) as archive:
        for key, value in values.items():
            archive[key] = value


def read(specifier):
    return {key: matrix.copy() for key, matrix in native.SequentialFloatMatrixReader(specifier)}


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Forty utterances of twenty speakers, in the working folder. The classes are 1, 2 and 10."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    shifts, ids = rng.normal(size=(20, 2)), np.array([1, 2, 10])
    feats, ali, post, speakers = {}, {}, {}, {}
    for n in range(40):
        key, classes = f"u{n:02}", rng.integers(3, size=rng.integers(20, 60))
        feats[key] = (CENTRES[classes] + shifts[n // 2] + rng.normal(size=(len(classes), 2)) / 2).astype("f4")
        ali[key], speakers[key] = ids[classes].tolist(), f"s{n // 2:02}"
        post[key] = [[(int(ids[k]), 0.75), (int(ids[k - 1]), 0.125)][: rng.integers(3)] for k in classes]
    write(native.FloatMatrixWriter, "ark,scp:feats.ark,feats.scp", feats)
    write(native.Int32VectorWriter, "ark:ali.ark", ali)
    write(native.PosteriorWriter, "ark:post.ark", post)
    Path("utt2spk").write_text("".join(f"{key} {speaker}\n" for key, speaker in speakers.items()))
    frames = [speakers[key] for key in feats for _ in feats[key]]
    return SimpleNamespace(
        feats=feats, ali=ali, post=post, x=np.concatenate([*feats.values()]), speakers=frames
    )


def joined(values):
    return [each for value in values.values() for each in value]


def gathered(*features, **options):
    """All frames, their speakers, and each one's weight on each class."""
    x, speakers, weights = [], [], []
    for batch in Archives(features, **options).tokens():
        x.append(batch.x)
        speakers += batch.speakers.to_pylist()
        if hasattr(batch.labels, "probabilities"):
            rows = batch.labels.probabilities.toarray()
            weights += [{k: w for k, w in zip(batch.labels.classes, row, strict=True) if w} for row in rows]
        elif batch.labels is not None:
            given = np.ones(len(batch.x)) if batch.weights is None else batch.weights
            weights += [{k: w} for k, w in zip(batch.labels.to_pylist(), given, strict=True)]
    return np.concatenate(x), speakers, weights


@pytest.mark.parametrize("window", [4096, 8192, 1 << 24])
@pytest.mark.parametrize("features", ["feats.ark", "feats.scp", "ark,s,cs:feats.ark"])
def test_windows_and_batches_may_end_anywhere(data, monkeypatch, features, window):
    monkeypatch.setattr(entries, "WINDOW_BYTES", window)
    monkeypatch.setattr(source, "BATCH_VALUES", 500)
    x, speakers, weights = gathered(features, utt2spk=Path("utt2spk"), posteriors=["post.ark"])
    np.testing.assert_array_equal(x, data.x)
    assert speakers == data.speakers
    assert weights == list(map(dict, joined(data.post)))
    assert gathered(features, alignments=["ali.ark"])[2] == [{k: 1} for k in joined(data.ali)]


def test_one_weighted_class_a_frame(data):
    write(native.PosteriorWriter, "ark:one.ark", {u: [[(k, k / 16)] for k in data.ali[u]] for u in data.ali})
    assert gathered("feats.ark", posteriors=["one.ark"])[2] == [{k: k / 16} for k in joined(data.ali)]


@pytest.mark.parametrize("form", ["text", "compressed", "double", "mixed"])
def test_archives_written_by_kaldi(data, kaldi, form):
    options = ["--compress=true"] if form in ("compressed", "mixed") else []
    mode = "ark,t" if form == "text" else "ark"
    if form == "double":
        write(native.DoubleMatrixWriter, "ark:copy.ark", {u: x.astype(float) for u, x in data.feats.items()})
    else:
        peer.run(kaldi / "copy-feats", *options, "scp:feats.scp", f"{mode}:copy.ark")
    if form == "mixed":
        plain, compressed = Path("feats.ark").read_bytes(), Path("copy.ark").read_bytes()
        Path("copy.ark").write_bytes(plain[: plain.index(b"u20 ")] + compressed[compressed.index(b"u20 ") :])
    peer.run(kaldi / "copy-feats", "ark:copy.ark", "ark:decoded.ark")
    peer.run(kaldi / "copy-post", "ark:post.ark", f"{mode}:post2.ark")
    peer.run(kaldi / "copy-int-vector", "ark:ali.ark", f"{mode}:ali2.ark")
    x, _, weights = gathered("copy.ark", posteriors=["post2.ark"])
    np.testing.assert_allclose(x, joined(read("ark:decoded.ark")), rtol=1e-6)
    np.testing.assert_allclose(x, data.x, atol=0.1)
    assert weights == list(map(dict, joined(data.post)))
    assert gathered("copy.ark", alignments=["ali2.ark"])[2] == [{k: 1} for k in joined(data.ali)]


@pytest.mark.parametrize("options", ["ark", "ark,s"])
def test_utterances_without_labels_are_left_out_and_counted(data, options):
    del data.ali["u03"]
    write(native.Int32VectorWriter, "ark:ali.ark", data.ali)
    archives = Archives(["feats.scp"], alignments=[f"{options}:ali.ark"])
    assert [k for batch in archives.tokens() for k in batch.labels.to_pylist()] == joined(data.ali)
    assert archives.left_out == {"with no alignments": len(data.feats["u03"])}


@pytest.mark.parametrize("moved", ["u00", "u20", "u38"])
def test_a_broken_promise_of_sorted_keys_is_an_error(data, moved):
    data.ali[moved] = data.ali.pop(moved)
    write(native.Int32VectorWriter, "ark:ali.ark", data.ali)
    with pytest.raises(JemapError, match=f"marked as sorted, but '{moved}' comes after 'u39'"):
        gathered("feats.ark", alignments=["ark,s:ali.ark"])


@pytest.mark.parametrize("utt2spk", ["ark:utt2spk", "ark,t:utt2spk", "ark:cat utt2spk |"])
def test_utt2spk_may_be_a_specifier(data, utt2spk):
    assert gathered("feats.ark", utt2spk=utt2spk, run_commands=True)[1] == data.speakers


def test_shards_in_any_order(data):
    for job in range(3):
        write(native.Int32VectorWriter, f"ark:ali.{job}.ark", dict(list(data.ali.items())[::-1][job::3]))
    assert gathered("feats.scp", alignments=["ali.?.ark"])[2] == [{k: 1} for k in joined(data.ali)]


@pytest.mark.parametrize("name", ["feats.ark", "post.ark", "ali.ark"])
@pytest.mark.parametrize("lost", [1, 5, 33])
@pytest.mark.parametrize("features", ["feats.ark", "feats.scp"])
def test_a_truncated_archive_is_refused(data, features, name, lost):
    Path(name).write_bytes(Path(name).read_bytes()[:-lost])
    labels = {"alignments": ["ali.ark"]} if name == "ali.ark" else {"posteriors": ["post.ark"]}
    with pytest.raises(JemapError, match=rf"cannot read .* {name[:-4]}\..*truncated"):
        gathered(features, **labels)


def test_bad_archives_are_refused_with_the_cause(data):
    def check(message, *features, **options):
        with pytest.raises(JemapError, match=message):
            gathered(*features, **options)

    check("features from post.ark", "post.ark")
    check("alignments from post.ark", "feats.ark", alignments=["post.ark"])
    check("posteriors from ali.ark", "feats.ark", posteriors=["ali.ark"])
    Path("few").write_text("u00 s\n")
    check("few has no speaker for utterance 'u01'", "feats.ark", utt2spk=Path("few"))
    write(native.Int32VectorWriter, "ark:short.ark", {"u00": [1, 2]})
    check("'u00' has .* frames of features, but 2 of alignments", "feats.ark", alignments=["short.ark"])
    write(native.FloatMatrixWriter, "ark:odd.ark", {"w": np.array([[1, 2, 3], [4, np.nan, 6]], "f4")})
    check("'w' has 3 features, and those before it 2", "feats.ark", "odd.ark")
    check("'w', frame 1, feature 1: the value is nan", "odd.ark")


def test_shell_commands_run_only_when_asked(data):
    native.FloatMatrix(data.feats["u00"]).write("one.mat", True)
    Path("piped.scp").write_text("u00 touch ran; cat one.mat |\n")
    for features in ("piped.scp", "ark:touch ran; cat feats.ark |"):
        with pytest.raises(JemapError, match="shell command; pass --run-commands"):
            gathered(features)
    assert not Path("ran").exists()
    np.testing.assert_array_equal(gathered("piped.scp", run_commands=True)[0], data.feats["u00"])
    Path("ali.gz").write_bytes(gzip.compress(Path("ali.ark").read_bytes()))
    weights = gathered("feats.ark", alignments=["ark:gunzip -c ali.gz |"], run_commands=True)[2]
    assert weights == [{k: 1} for k in joined(data.ali)]
    with pytest.raises(JemapError, match="has failed"):
        gathered("ark:cat feats.ark; false |", run_commands=True)


def test_the_commands_on_archives(data):
    inputs = "feats.scp", "--utt2spk", "utt2spk"
    run("fit", *inputs, "--posteriors", "post.ark", "-o", "model.jemap")
    run("adapt", "model.jemap", *inputs, "--posteriors", "post.ark", "--weight", 0.5, "-o", "profiles.jemap")
    run("export", "profiles.jemap", "-o", "means.ark")
    model = jemap.load("model.jemap")
    assert model.classes.tolist() == [1, 2, 10]
    soft = np.array([[dict(frame).get(k, 0) for k in (1, 2, 10)] for frame in joined(data.post)])
    expected = model.adapt(data.x, soft / 2, data.speakers)
    means = read("ark:means.ark")
    assert list(means) == expected.speakers.tolist()
    np.testing.assert_allclose(list(means.values()), expected.means, rtol=1e-6)

    rows = table("classify", "profiles.jemap", *inputs, "--alignments", "ali.ark")
    assert [int(row["predicted"]) for row in rows] == expected.predict(data.x, data.speakers).tolist()
    assert (rows[-1]["utterance"], int(rows[-1]["frame"])) == ("u39", len(data.ali["u39"]) - 1)

    assert "is an input" in refused("adapt", "model.jemap", *inputs, "--unlabelled", "-o", "feats.ark")
    before = Path("profiles.jemap").read_bytes()
    Path("feats.ark").write_bytes(Path("feats.ark").read_bytes()[:-9])
    assert "truncated" in refused("adapt", "profiles.jemap", *inputs, "--unlabelled", "-o", "profiles.jemap")
    assert Path("profiles.jemap").read_bytes() == before


def test_the_same_posterior_as_ivector_extract(data, kaldi):
    model = peer.make_model(np.random.default_rng(0), classes=11, features=2, rank=4)
    peer.write_extractor(kaldi, model, Path("final.ie"))
    peer.extract(kaldi, "final.ie", ".")
    model.save("model.jemap")
    run("adapt", "model.jemap", "feats.ark", "--posteriors", "post.ark", "-o", "means.ark")
    peer.run(kaldi / "copy-matrix", "ark:means.ark", "ark,t:means.txt")
    means = list(read("ark:means.txt").values())
    np.testing.assert_allclose(means, peer.extracted_means(model, "."), rtol=1e-4, atol=1e-4)


def test_archives_as_their_users_saved_them(shared, kaldi, tmp_path):
    files = shared / "files"
    for name, utt2spk in [
        ("kaldi_ami_feats_text.ark", None),
        ("kaldi_usctimit_dev_1.ark", files / "kaldi_usctimit_dev.utt2spk"),
    ]:
        peer.run(kaldi / "copy-feats", f"ark:{files / name}", f"ark:{tmp_path}/plain.ark")
        expected = read(f"ark:{tmp_path}/plain.ark")
        x, speakers, _ = gathered(str(files / name), utt2spk=utt2spk)
        np.testing.assert_allclose(x, joined(expected), atol=1e-4)
        assert set(speakers) == ({"f1"} if utt2spk else set(expected))
