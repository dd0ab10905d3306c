"""Nothing is lost when profiles are saved, shared between threads, or changed by several programs."""

import copy
import errno
import multiprocessing
import os
import pickle
import stat
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from corpus import CLASSES, IDS, assert_same, contents, model, probabilities, sample
from oracle import random_prior

import jemap
from jemap import JemapError
from jemap.io.atomic import locked


@pytest.fixture
def path(tmp_path):
    model().adapt(*sample()).save(path := tmp_path / "p.jemap")
    return path


class Program:
    """Profiles, and the same in a dictionary, with the speakers as they were last read from or written to the file."""

    def __init__(self, profiles, speakers):
        self.profiles, self.speakers, self.base = profiles, copy.deepcopy(speakers), copy.deepcopy(speakers)
        self.tokens = []

    def add(self, speaker, label, x, sign=1):
        shape = len(self.profiles.model.classes), 1 + len(x)
        self.speakers.setdefault(speaker, np.zeros(shape))[label] += sign * np.r_[1, x]

    def save(self, path, stored):
        def differ(one, other, speaker):
            return not np.array_equal(one.get(speaker), other.get(speaker))

        touched = {name for name in self.base | self.speakers if differ(self.base, self.speakers, name)}
        if any(differ(self.base, stored, name) and name in self.speakers | stored for name in touched):
            with pytest.raises(JemapError, match="saving would undo"):
                self.profiles.save(path)
            return "refused"
        self.profiles.save(path)
        for name in touched:
            stored.pop(name, None)
        stored |= {name: self.speakers[name].copy() for name in touched & self.speakers.keys()}
        self.base = copy.deepcopy(self.speakers)
        return "saved"


@pytest.mark.parametrize("classes", [3, 100])
@pytest.mark.parametrize("seed", range(4))
def test_random_histories_of_several_programs_agree_with_dictionaries(tmp_path, classes, seed):
    rng, path, stored, outcomes = np.random.default_rng(seed), tmp_path / "p.jemap", {}, set()
    own = jemap.Model(random_prior(rng, classes, 2, "factor"), range(classes))
    everyone = [f"speaker {n}" * (1 + n % 2) for n in range(12)]
    jemap.Profiles(own).save(path)
    programs = [Program(jemap.load(path), {}) for _ in range(3)]
    for _ in range(250):
        program = programs[turn := rng.integers(3)]
        # Whole numbers add exactly, and make it likely that two different profiles look alike.
        token = str(rng.choice(everyone)), int(rng.integers(3)), rng.integers(-2, 3, 2).astype(float)
        speaker, label, x = token
        match rng.choice(
            ["update", "update", "live", "merge", "remove", "delete", "copy", "save", "save", "load"]
        ):
            case "update" | "live" | "merge" as how:
                if how == "update":
                    program.profiles.update([x], label, speaker)
                elif how == "live":
                    program.profiles.live(speaker).observe(x, label)
                else:
                    program.profiles.merge(own.adapt([x], label, speaker))
                program.add(*token)
                program.tokens.append(token)
            case "remove" if program.tokens:
                speaker, label, x = token = program.tokens.pop(rng.integers(len(program.tokens)))
                program.profiles.remove([x], label, speaker)
                program.add(*token, sign=-1)
            case "delete" if speaker in program.speakers:
                program.profiles.delete(speaker)
                del program.speakers[speaker]
                program.tokens = [token for token in program.tokens if token[0] != speaker]
            case "copy":
                program.profiles = pickle.loads(pickle.dumps(program.profiles))
            case "save":
                outcomes.add(program.save(path, stored))
                assert_same(jemap.load(path), stored)
            case "load":
                some = None if rng.random() < 0.4 else rng.choice(everyone, 4).tolist()
                wanted = {name: stored[name] for name in stored if some is None or name in some}
                program = programs[turn] = Program(jemap.load(path, some), wanted)
        assert_same(program.profiles, program.speakers)
    assert outcomes == {"saved", "refused"}


def test_one_speaker_is_saved_back_in_their_place(path):
    whole, one = jemap.load(path), jemap.load(path, speakers=["Zoë"])
    for _ in range(2):
        for profiles in (whole, one):
            profiles.update([[1, 2, 3]], "e", "Zoë")
        one.save(path)
        assert_same(jemap.load(path), whole)
        assert jemap.load(path).speakers.tolist() == whole.speakers.tolist()


def test_a_copy_saved_elsewhere_does_not_hide_another_programs_change(path):
    slow, quick = jemap.load(path), jemap.load(path)
    slow.update([[1, 2, 3]], "e", "7")
    slow.save(path.with_name("backup.jemap"))
    quick.update([[1, 2, 3]], "e", "007")
    quick.save(path)
    slow.save(path)
    assert jemap.load(path).tokens == len(sample().x) + 2


def test_parts_of_a_file_can_be_merged_and_saved_back(path):
    some = jemap.load(path, speakers="7")
    some.merge(jemap.load(path, speakers=["007", "NA"]))
    some.delete("007")
    some.save(path)
    assert set(IDS) - set(jemap.load(path).speakers) == {"007"}


def test_programs_that_found_no_file_do_not_undo_each_other(tmp_path):
    programs, path = [jemap.Profiles(model()) for _ in range(3)], tmp_path / "p.jemap"
    time.sleep(0.05)  # the clock of files is coarse
    for profiles, speaker in zip(programs, ["ann", "bo", "ann"], strict=True):
        profiles.update([[1, 2, 3]], "e", speaker)
    programs[0].save(path)
    programs[1].save(path)
    with pytest.raises(JemapError, match="'ann'"):
        programs[2].save(path)
    assert jemap.load(path).speakers.tolist() == ["ann", "bo"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_another_threads_change():
    profiles, held = model().adapt(*sample()), threading.Event()

    def change():
        with profiles.cells.lock:
            held.set()
            time.sleep(0.2)

    threading.Thread(target=change).start()
    held.wait()
    child = multiprocessing.get_context("fork").Process(
        target=profiles.predict, args=([[1, 2, 3]], "7"), daemon=True
    )
    child.start()
    child.join(20)
    assert child.exitcode == 0


def test_a_new_model_reaches_everyone_and_is_not_undone(path):
    late, expected = jemap.load(path, speakers="7"), jemap.load(path)
    refit = jemap.Model(model("factor").prior, CLASSES[::-1], columns=model().columns)
    jemap.load(path, speakers=[]).with_model(refit).save(path)
    for profiles in (late, expected):
        profiles.update([[1, 2, 3]], "e", "new")
    late.save(path)
    assert jemap.load(path).model.prior.cov is None
    assert_same(jemap.load(path), expected.with_model(refit))
    late.set_class_probs("equal")
    with pytest.raises(JemapError, match=r"the model in .* has been replaced"):
        late.save(path)


def test_a_save_replaces_only_its_own_kind(path):
    model().save(stored_model := path.with_name("m.jemap"))
    (table := path.with_name("t.csv")).write_text("speaker,label,f\n")
    few = model().adapt([[1, 2, 3]], "e", "7")
    mistakes = [
        (model(), path, "holds profiles"),
        (model(), table, "holds tokens"),
        (few, stored_model, "holds a model"),
        (few, table, "holds tokens"),
        (few, path, f"holds {len(IDS) - 1} other speakers"),
        (few, path.with_name("x" * 300), "too long"),
        (model(), path / "m.jemap", "cannot write"),
    ]
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    for thing, where, message in mistakes:
        with pytest.raises(JemapError, match=message):
            thing.save(where)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before
    few.save(longest := path.with_name("é" * 127))
    assert jemap.load(longest).tokens == 1


def test_a_folder_that_cannot_be_flushed_is_no_failure(path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    profiles = jemap.load(path)
    profiles.decay(0.5)
    profiles.save(path)
    assert jemap.load(path).tokens == len(sample().x) / 2


def _add_as(user, path):
    os.setgroups([4000])
    os.setgid(user)
    os.setuid(user)
    os.umask(0o077)
    with locked(path):
        profiles = jemap.load(path)
        profiles.update([[1, 2, 3]], "e", "7")
        profiles.save(path)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_users_share_a_file():
    with tempfile.TemporaryDirectory() as folder:
        model().adapt(*sample()).save(path := Path(folder) / "p.jemap")
        for shared, mode in ((folder, 0o770), (path, 0o660)):
            os.chown(shared, 4001, 4000)
            os.chmod(shared, mode)
        jemap.load(path).save(path)
        assert path.stat().st_uid == 4001
        for user in (4001, 4002, 4001):
            child = multiprocessing.get_context("fork").Process(target=_add_as, args=(user, path))
            child.start()
            child.join(30)
            assert child.exitcode == 0
            assert (path.stat().st_gid, path.stat().st_mode & 0o777) == (4000, 0o660)
        assert jemap.load(path).tokens == len(sample().x) + 3


RETRYING = """
import sys, jemap
for speaker in ["shared", sys.argv[2]] * 10:
    while True:
        profiles = jemap.load(sys.argv[1], speakers=[speaker])
        profiles.update([[1, 2, 3]], "e", speaker)
        try:
            profiles.save(sys.argv[1])
            break
        except jemap.JemapError:
            assert speaker == "shared"
"""


def test_programs_that_take_no_lock_lose_nothing(path):
    programs = [subprocess.Popen([sys.executable, "-c", RETRYING, path, name]) for name in "abc"]
    assert [program.wait() for program in programs] == [0, 0, 0]
    assert jemap.load(path, speakers=["shared", *"abc"]).counts.sum(1).tolist().count(10) == 3
    assert jemap.load(path).tokens == len(sample().x) + 60
    assert list(path.parent.iterdir()) == [path]


def test_threads_lose_nothing_and_see_whole_profiles(path):
    profiles, x = jemap.Profiles(model()), np.ones((50, 3))
    expected = model().predict_proba(x[:1])

    def work(thread):
        live = profiles.live("shared")
        for step in range(25):
            profiles.update(x, "e", [f"{thread}-{step}-{n}" for n in range(50)])
            live.observe(x[0], "E")
            profiles.merge(model().adapt(x[:2], "NA", "shared"))
            profiles.remove(x[:1], "NA", "shared")
            profiles.delete(f"{thread}-{step}-0")
            np.testing.assert_array_equal(profiles.predict_proba(x[:1], f"{thread}-{step}-0"), expected)
            if step % 8 == 0:
                profiles.save(path.with_name("threads.jemap"))
        return live

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            lives = list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert (len(profiles), profiles.tokens) == (1 + 100 * 49, 100 * 51)
    assert contents(profiles)["shared"][:, 0].tolist() == [100, 0, 0, 100]
    np.testing.assert_allclose(lives[0].means, profiles.posterior("shared").means[0])


FORKING = """
import multiprocessing, numpy as np, jemap
from corpus import model, sample
x, labels, speakers = sample()
profiles = model().adapt(x, labels, speakers)
expected, means = profiles.predict_proba(x, speakers), profiles.posterior().means
guessed = model().adapt(x, None, speakers).means
jemap.adapt(model().prior, np.ones(4), np.ones((4, 3)))

def work():
    np.testing.assert_allclose(profiles.predict_proba(x, speakers), expected, atol=1e-9)
    np.testing.assert_allclose(profiles.posterior().means, means, atol=1e-9)
    np.testing.assert_allclose(model().adapt(x, None, speakers).means, guessed, atol=1e-6)
    try:
        jemap.fit(x, labels, speakers)
    except jemap.JemapError as error:
        print(error, flush=True)

child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
child.start()
child.join(60)
assert child.exitcode == 0
"""


def test_a_forked_worker_answers_or_says_to_spawn():
    done = subprocess.run(
        [sys.executable, "-c", FORKING], capture_output=True, text=True, cwd=Path(__file__).parent
    )
    assert done.returncode == 0, done.stderr
    assert '"spawn"' in done.stdout


@pytest.mark.parametrize("form", ["dense", "factor"])
def test_one_speaker_gets_the_papers_probabilities(form):
    x, labels, speakers = sample(form=form)
    profiles = model(form).adapt(x, labels, speakers)
    totals = contents(profiles)["Zoë"][None]
    expected = probabilities(model(form), totals[..., 0], totals[..., 1:], x, np.zeros(len(x)))
    np.testing.assert_allclose(profiles.predict_proba(x, "Zoë"), expected, atol=1e-10)


@pytest.mark.parametrize("projected", [False, True])
@pytest.mark.parametrize(
    ("value", "weight"), [(10.0**n, 1) for n in (3, 5, 7, 9, 12, 20)] + [(1, 1e6), (1, 1e18)]
)
def test_what_update_takes_remove_undoes(value, weight, projected):
    own = jemap.Model(model().prior, CLASSES, projection=np.eye(3) + 0.1 if projected else None)
    profiles = own.adapt(*sample())
    before, token = profiles.posterior("7").means, ([[0, -value, 0]], "E", "7", weight)
    if max(value, weight / 1e3) > 1e6:
        with pytest.raises(JemapError, match=r"million standard deviations|over the limit"):
            profiles.update(*token)
        with pytest.raises(JemapError):
            profiles.live("7").observe(token[0][0], "E", weight)
    else:
        profiles.update(*token)
        profiles.remove(*token)
    np.testing.assert_allclose(profiles.posterior("7").means, before, atol=1e-9)


def test_a_stream_may_fill_one_buffer_again():
    rng, buffer = np.random.default_rng(0), np.empty((100_000, 3))
    batches = rng.normal(size=(4, *buffer.shape))

    def refilled():
        for batch in batches:
            buffer[:] = batch
            yield model().tokens(buffer, "e", "ann")

    profiles = jemap.Profiles(model())
    profiles.enrol(refilled())
    assert_same(profiles, model().adapt(batches.reshape(-1, 3), "e", "ann"))
