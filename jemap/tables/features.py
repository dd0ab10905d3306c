"""The one rule for which columns of numbers are measurements, when the user has not said."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from jaxtyping import Bool, Float, Int

# The first group that a table has a column from decides.
SPEAKER_NAMES = (
    ("speaker", "speaker_id", "speakerid", "spk", "spkr", "spk_id", "talker"),
    ("subject", "subject_id", "subj", "participant", "participant_id", "user", "user_id", "userid", "writer"),
    ("name",),  # FAVE
)
LABEL_NAMES = (
    ("label",),
    ("vowel", "vowel_id", "class", "phone", "phoneme", "intervalname", "keyword", "gesture"),
)
WORD = "word"
_KNOWN = {name for group in SPEAKER_NAMES + LABEL_NAMES for name in group}

_FORMANT = re.compile(
    r"(?P<before>.*[\W_]|mean|median|avg|norm|log|)f(?:ormant)?_?(?P<number>\d)(?!\d)(?P<after>.*)"
)
_HERTZ = re.compile(r"[\W_]*hz\W*$")
_BESIDE_FORMANTS = re.compile(r"(.*_)?(b|bw|bandwidth|a|amp|h)_?#.*")  # bandwidths, amplitudes and harmonics
# Numbers that say which token, when, or whose.
_BOOKKEEPING = re.compile(
    r"((.*_)?(id|idx|index|num|number|no|time|timestamp)|(time|timepoint)_.*|t|beg|begin|start|end|midpoint"
    r"|row|item|token|trial|rep|repetition|session|block|fold|stress|age|year|yob|sex|gender|height|group)_?\d*"
)
_UNNAMED = re.compile(r"|unnamed:_\d+|index_level_\d+|level_\d+")
_USUAL_SERIES = re.compile(r"(|[a-z]|pc|ch|dim|feat|feature|emb|mfcc|lpc|delta)_?\[?#]?")
_LONG_SERIES = 4
_FEWEST_ROWS = 8  # from which a column's nature is judged


@lru_cache(maxsize=1 << 14)
def key(name: str) -> str:
    """The form in which column names are compared: `Speaker ID` is `speaker_id`."""
    return re.sub(r"[\s_.-]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def is_known(name: str) -> bool:
    """Whether speakers or labels often go by this name."""
    return key(name) in _KNOWN


def is_bookkeeping(name: str) -> bool:
    return _BOOKKEEPING.fullmatch(key(name)) is not None


def series(name: str) -> str:
    """What the columns of one numbered series share: `mfcc#` for `mfcc1`."""
    return re.sub(r"\d+", "#", key(name))


def unfit(
    names: Sequence[str], x: Float[np.ndarray, "N D"], speakers: Int[np.ndarray, " N"]
) -> tuple[dict[str, str], list[str]]:
    """From a sample of rows: why each column that is no measurement is none, and which others never vary in it."""
    reasons = {name: "has no name" for name in names if _UNNAMED.fullmatch(key(name))}
    if len(x) < _FEWEST_ROWS:
        return reasons, []
    # Pairs of rows are drawn at random, since neighbours in a file tend to be alike.
    anyone = np.random.default_rng(0).permutation(len(x))
    ordered = anyone[np.argsort(speakers[anyone], kind="stable")]
    paired = np.flatnonzero(speakers[ordered[1:]] == speakers[ordered[:-1]])
    overall = _share_differing(x[anyone[1:]], x[anyone[:-1]])
    within = _share_differing(x[ordered[paired + 1]], x[ordered[paired]])
    tests = {
        "is constant within speakers": (overall > 0)
        & (within <= 0.02 * overall)
        & (len(paired) >= _FEWEST_ROWS / 2),
        "counts rows": _counts_rows(x, speakers),
        "is mostly empty": np.isnan(x).mean(0) > 0.5,
    }
    reasons |= {
        names[column]: reason for reason, found in tests.items() for column in np.flatnonzero(found).tolist()
    }
    return reasons, [
        name for name, share in zip(names, overall, strict=True) if not share and name not in reasons
    ]


def conventional(names: Sequence[str]) -> list[list[str]]:
    """The formants, numbered series and list columns among these: none, one choice, or several if it is in doubt."""
    names = [name for name in names if not is_bookkeeping(name)]
    forms = [] if any(re.fullmatch(r"f_?\d\d+", key(name)) for name in names) else _formants(names)
    rest = [name for name in names if not (forms and _FORMANT.fullmatch(key(name)))]
    strong: set[str] = set()
    # `rating1` and `rating2` may be measurements, but do not prove the others to be none.
    weak: set[str] = set()
    for pattern, members in _grouped((series(name), name) for name in rest).items():
        if (len(members) > 1 or pattern.endswith("[#]")) and not (
            forms and _BESIDE_FORMANTS.fullmatch(pattern)
        ):
            sure = len(members) >= _LONG_SERIES or pattern.endswith("[#]") or _USUAL_SERIES.fullmatch(pattern)
            (strong if sure else weak).update(members)
    choices = [strong | set(form) for form in forms] or [strong | weak]
    if weak and not (forms or strong) and len(names) > 2 * len(weak):
        choices.insert(0, set(names))
    return [[name for name in names if name in choice] for choice in choices if choice]


def formant(name: str) -> int | None:
    """2 for `f2`, `F2_50`, `F2@20` or `F2 (Hz)`; None for anything that is not the name of a formant."""
    match = re.match(r"f([1-5])(?!\d)", name, re.IGNORECASE)
    return int(match[1]) if match else None


def rises(column: Float[np.ndarray, " N"], speakers: Int[np.ndarray, " N"]) -> bool:
    """Whether it nearly always goes up from one of a speaker's rows to the next, as a time does."""
    steps = _steps(column, speakers)
    return len(steps) >= _FEWEST_ROWS and bool(np.mean(steps > 0) > 0.9)


def _formants(names: Iterable[str]) -> list[list[str]]:
    """Plain F1 and F2 come before any other form, and `norm_F1` before `norm_F1@20%`."""
    matches = [(match, name) for name in names if (match := _FORMANT.fullmatch(key(name)))]
    forms = _grouped(
        (f"{match['before']}f{series(_HERTZ.sub('', match['after']))}", name) for match, name in matches
    )
    numbers = {name: match["number"] for match, name in matches}
    if any(numbers[name] != "0" for name in forms.get("f", ())):
        return [forms["f"]]
    forms = {form: members for form, members in forms.items() if {"1", "2"} <= set(map(numbers.get, members))}
    stems = [members for form, members in forms.items() if all(other.startswith(form) for other in forms)]
    return stems or list(forms.values())


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for group, name in pairs:
        groups.setdefault(group, []).append(name)
    return groups


def _share_differing(a: Float[np.ndarray, "N D"], b: Float[np.ndarray, "N D"]) -> Float[np.ndarray, " D"]:
    return ((a < b) | (a > b)).sum(0) / np.maximum((~np.isnan(a) & ~np.isnan(b)).sum(0), 1)


def _steps(values: np.ndarray, speakers: Int[np.ndarray, " N"]) -> np.ndarray:
    order = np.argsort(speakers, kind="stable")
    with np.errstate(invalid="ignore"):
        return np.diff(values[order], axis=0)[np.diff(speakers[order]) == 0]


def _counts_rows(x: Float[np.ndarray, "N D"], speakers: Int[np.ndarray, " N"]) -> Bool[np.ndarray, " D"]:
    """Whole numbers that go up by one step, or that never repeat where measurements as dense would have to."""
    found = np.zeros(x.shape[1], bool)
    for column in np.flatnonzero((np.isfinite(x) & (x == x.round())).all(0)):
        values, steps = x[:, column], _steps(x[:, column], speakers)
        regular = rises(values, speakers) and np.mean(steps == steps[steps > 0].min()) > 0.5
        found[column] = regular or (
            0 < 20 * np.ptp(values) < len(x) ** 2 and len(np.unique(values)) == len(x)
        )
    return found
