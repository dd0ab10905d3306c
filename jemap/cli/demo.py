"""`jemap demo`."""

from __future__ import annotations

import time
from importlib.resources import as_file, files
from typing import TYPE_CHECKING

from jemap.cli.console import working

if TYPE_CHECKING:
    from jemap.evaluation import Evaluation
    from jemap.evaluation.sample import Sample

CREDIT = """\
Ten American English vowels from 76 men, women and children, measured by Peterson & Barney (1952),
"Control methods used in a study of the vowels", JASA 24, 175-184."""
NEXT = """\
On your own table, with a row for each token and columns for the speaker, the label and the features:
  jemap evaluate table.csv
  jemap fit table.csv -o model.jemap
  jemap adapt model.jemap enrolment.csv -o profiles.jemap
  jemap classify profiles.jemap new.csv"""
CROWD, TOKENS_EACH = 20_000, 8


def demo() -> None:
    """Run the whole job on Peterson & Barney's vowels."""
    print(CREDIT, end="\n\n", flush=True)

    from jemap.cli.inputs import gather
    from jemap.evaluation import evaluate
    from jemap.evaluation.sample import as_sample
    from jemap.io.tables import Tables

    with as_file(files("jemap") / "data" / "peterson_barney.csv") as path:
        x, labels, speakers, *_ = gather(Tables([path]))
    with working("Fitting") as step:
        result = evaluate(x, labels, speakers, scale="log", methods=["map"], progress=step)
    print(_errors(result), end="\n\n", flush=True)
    with working("Adapting"):
        seconds = _time_a_crowd(as_sample(x, labels, speakers, "log"))
    print(f"Adapted {CROWD:,} speakers in {seconds:.3f} s: {CROWD / seconds:,.0f} speakers a second.")
    print(f"Each was {TOKENS_EACH} tokens drawn at random from one of the 76. Compiling is not counted.")
    print(f"\n{NEXT}")


def _errors(result: Evaluation) -> str:
    from jemap.evaluation.report import METHODS

    tests = {
        "one token of each vowel": result.one_token,
        "only the other five vowels": result.unsaid,
        "20 tokens with no labels": result.unlabelled,
    }
    headings = "".join(f"{METHODS[method]:>16}" for method in result.unsaid)
    rows = (
        f"  {title:28}" + "".join(f"{score.error:16.1%}" for score in scores.values())
        for title, scores in tests.items()
    )
    return "\n".join(["Errors on held-out speakers,", f"{'after hearing':30}{headings}", *rows])


def _time_a_crowd(sample: Sample) -> float:
    """Seconds from tokens to every speaker's class means, the second time round."""
    import numpy as np

    from jemap.training import fit

    model = fit(sample.x, sample.labels, sample.owners)
    random = np.random.default_rng(0)
    rows_of = np.argsort(sample.owners, kind="stable").reshape(sample.speakers, -1)
    for _ in range(2):
        voices = random.integers(sample.speakers, size=(CROWD, 1))
        rows = rows_of[voices, random.integers(rows_of.shape[1], size=(CROWD, TOKENS_EACH))].ravel()
        x, labels, speakers = sample.x[rows], sample.labels[rows], np.arange(CROWD).repeat(TOKENS_EACH)
        start = time.perf_counter()
        model.adapt(x, labels, speakers).posterior(variances=False)
        seconds = time.perf_counter() - start
    return seconds
