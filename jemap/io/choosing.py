"""Choosing the speaker, the label and the features of some tables, or asking for all that is in doubt at once."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jemap.errors import Doubt
from jemap.io.columns import Header, listing
from jemap.io.table import Table
from jemap.tables.features import WORD, conventional, is_bookkeeping, is_known, key, rises, series, unfit
from jemap.tables.ids import Knows
from jemap.tables.names import Names
from jemap.tables.tokens import Columns

Labels = Literal["required", "optional", "ignored"]

SAMPLE_NUMBERS = 1 << 19  # once a sample has this many, no more files are opened for it
_SPEECH = re.compile("word|sound|utt|sentence|item|phone|context")  # what was said comes in runs too


class Selection(NamedTuple):
    """What to take from the input. Whatever is left unsaid is found from the columns' names and first rows."""

    speaker: tuple[str, ...] = ()
    label: str | None = None
    features: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()  # rows with any other label are left out
    keep: tuple[str, ...] = ()  # columns to pass on in `Excerpt.names`
    labels: Labels = "required"  # if required, rows with no label are left out
    scale: str | None = None  # values that it cannot take are refused
    sheet: str | None = None
    session: str | None = None
    word: str | None = None  # "none" for none
    covariates: tuple[str, ...] = ()
    time: str | None = None  # "none" if the rows are tokens, however they look
    token: str | None = None
    factors: tuple[str, ...] = ()  # covariates that are categorical, even if they are numbers
    keep_empty: bool = False  # whether a row with no feature still gives its speaker
    usual: Columns = Columns()  # a model's columns, which come before the obvious ones
    width: int | None = None  # its number of features
    known: tuple[Knows | None, Knows | None] = (None, None)  # the profiles' speakers and the model's classes


class Sample(NamedTuple):
    """The first rows of a few files, in the columns that the first file has."""

    numeric: list[str]
    x: Float[np.ndarray, "N D"]
    codes: dict[str, np.ndarray]  # a number for each distinct value, in the other columns


def choose(
    first: Table, others: Iterator[Table], asked: Selection, several: bool
) -> tuple[Columns, dict[str, str]]:
    """The columns, and the reason for passing over any that might have been taken for features."""
    header, doubts, options = first.header, [], {}
    speakers, labels = _candidates(header, asked, asked.usual)
    context = _context(header, asked, [*chain(*speakers), *labels])
    # A column of digit labels is no feature, even if labels are ignored.
    taken = [*chain(*speakers), *labels, *beside(context)]
    features, usual = header.features(asked.features, taken), asked.usual.features
    if usual and (not features or set(map(key, features)) == set(map(key, usual))):
        features = tuple(map(header.find, usual))  # in the model's order, however they were asked for
    labels = [] if asked.labels == "ignored" else labels
    label_in_doubt = len(labels) > 1 or (not labels and asked.labels == "required")
    by_tier = (
        speakers == [("group",)] and "file_name" in header and not (asked.speaker or asked.usual.speaker)
    )
    if features and len(speakers) == 1 and not (label_in_doubt or by_tier):
        return context._replace(features=features, speaker=speakers[0], label=next(iter(labels), None)), {}

    sample = _sample(first, others, taken, with_texts=by_tier or label_in_doubt or not speakers)
    speaker = speakers[0] if speakers else (_likely_speaker(sample, taken, several),)
    owners = _joint(sample, speaker)
    if len(speakers) != 1:
        doubts.append(_which("speaker", [*chain(*speakers)]) + "; @file is the file's name")
        options["--speaker"] = list(speaker)
    elif by_tier and _joint(sample, [header.find("file_name"), *speaker]).max(initial=0) > owners.max(
        initial=0
    ):
        doubts.append(
            "a name in 'group' comes in several recordings; if it is one person, give --speaker group"
        )
        options["--speaker"] = ["file_name", "group"]
    if label_in_doubt:
        doubts.append(_which("label", labels))
        options["--label"] = labels[:1] or [_likely_label(sample, speaker, owners)]
    reasons: dict[str, str] = {}
    if not features:
        features, reasons, doubt = _features(sample, owners, asked.width)
        if doubt:
            doubts.append(doubt)
            options["--features"] = list(features) or ["COLUMN"]
    if doubts:
        raise Doubt(first.path, [*doubts, f"the columns are {listing(header.names)}"], options)
    features = tuple(map(header.find, features))
    return context._replace(features=features, speaker=speaker, label=next(iter(labels), None)), reasons


def same_columns(table: Table, asked: Selection, chosen: Columns) -> Columns:
    """As a later file spells them. It may have another obvious name for its speaker or label."""
    header = table.header
    speakers, labels = _candidates(header, asked, chosen)
    labels = [] if asked.labels == "ignored" else labels
    if len(speakers) != 1:
        speakers = [tuple(map(header.find, chosen.speaker))]
    if len(labels) != 1:
        labels = (
            [header.find(chosen.label)] if chosen.label and (labels or asked.labels == "required") else []
        )
    features = tuple(map(header.find, chosen.features or ()))
    context = _context(header, asked._replace(token=chosen.token), [*speakers[0], *labels])
    return context._replace(features=features, speaker=speakers[0], label=next(iter(labels), None))


def beside(columns: Columns) -> list[str]:
    """Those that say more of a token than its speaker, label and features."""
    return [*filter(None, [columns.session, columns.word, *columns.covariates, columns.time, columns.token])]


def of_speakers(first: Table, others: Iterator[Table], columns: Columns) -> list[str]:
    """Unused columns that are constant within speakers, and shared by some, as far as the first rows show."""
    used = {*columns.speaker, columns.label, *beside(columns), *(columns.features or ())}
    unused = [name for name in first.text_columns() if name not in used][:100]
    if not unused:
        return []
    parts = [
        table.sample([*dict.fromkeys([*columns.speaker, *unused])], []) for table in chain([first], others)
    ]
    codes = {
        name: Names().add(pa.chunked_array([part.texts[name] for part in parts])) for name in parts[0].texts
    }
    sample = Sample([], np.zeros((0, 0)), codes)
    owners, numeric = _joint(sample, columns.speaker), first.numeric_columns()
    speakers = owners.max(initial=0) + 1
    return [
        name
        for name in unused
        if 2 * speakers <= len(owners)
        and _joint(sample, [*columns.speaker, name]).max() + 1 == speakers
        and 1 < codes[name].max() + 1 < speakers + (name in numeric and not key(name).endswith("id"))
    ]


def _context(header: Header, asked: Selection, taken: Sequence[str]) -> Columns:
    """A table may lack a column that the model remembers. At the fit, the word's is found by its name."""

    def find(name: str | None, usual: str | None) -> str | None:
        if name and key(name) == "none" and name not in header:
            return ""
        if name:
            return header.find(name)
        return (
            header.find(usual)
            if usual and header.is_unique(usual) and header.find(usual) not in taken
            else None
        )

    usual = asked.usual
    covariates = tuple(
        map(header.find, asked.covariates or [name for name in usual.covariates if name in header])
    )
    taken = [*taken, *covariates]
    word = find(asked.word, WORD if asked.width is None else usual.word) or None
    time = "" if usual.time == "" and not asked.time else find(asked.time, usual.time)
    token = find(asked.token, usual.token) if time else None
    return Columns(None, (), None, find(asked.session, usual.session) or None, word, covariates, time, token)


def _candidates(header: Header, asked: Selection, usual: Columns) -> tuple[list[tuple[str, ...]], list[str]]:
    speakers = [tuple(map(header.find, asked.speaker))] if asked.speaker else header.speakers(usual.speaker)
    if asked.label and (asked.labels != "ignored" or asked.label in header):
        return speakers, [header.find(asked.label)]
    return speakers, header.labels(usual.label)


def _which(role: str, candidates: Sequence[str]) -> str:
    return (
        f"the {role} could be {' or '.join(candidates)}"
        if candidates
        else f"no column is obviously the {role}"
    )


def _features(
    sample: Sample, owners: np.ndarray, width: int | None
) -> tuple[tuple[str, ...], dict[str, str], str]:
    """The best choice, the reasons against other columns, and what is in doubt, if anything."""
    reasons, constant = unfit(sample.numeric, sample.x, owners)
    left = [name for name in sample.numeric if name not in reasons]
    # A pixel at the edge of an image may be blank in the whole sample, and yet belongs with the others.
    varying = {series(name) for name in left if name not in constant}
    if varying:
        reasons |= {name: "is constant" for name in constant if series(name) not in varying}
        left = [name for name in left if name not in reasons]
    choices = conventional(left)
    if choices and not (len(left) == width != len(choices[0])):
        forms = "; ".join(listing(choice, 6) for choice in choices)
        return (
            tuple(choices[0]),
            reasons,
            f"the features could be any of ({forms})" * (len(choices) > 1),
        )
    doubtful = [
        name
        for name, column in zip(sample.numeric, sample.x.T, strict=True)
        if name in left and (is_known(name) or is_bookkeeping(name) or rises(column, owners))
    ]
    if doubtful:
        doubt = f"not every column of numbers looks like a measurement ({listing(doubtful)})"
        return tuple(name for name in left if name not in doubtful) or tuple(left), reasons, doubt
    against = "".join(f"; {name!r} {reason}" for name, reason in [*reasons.items()][:8])
    return tuple(left), reasons, "" if left else f"no column holds measurements{against}"


def _sample(first: Table, others: Iterator[Table], taken: Sequence[str], with_texts: bool) -> Sample:
    numeric = [name for name in first.numeric_columns() if name not in taken]
    texts = [
        *dict.fromkeys(
            [*(name for name in first.text_columns() if with_texts and name not in numeric), *taken, "@file"]
        )
    ]
    parts, numbers = [], 0
    for table in chain([first], others):
        if all(name in table.header for name in taken):
            parts.append(table.sample(texts, numeric))
            if (numbers := numbers + parts[-1].x.size) > SAMPLE_NUMBERS:
                break
    codes = {name: Names().add(pa.chunked_array([part.texts[name] for part in parts])) for name in texts}
    return Sample(numeric, np.concatenate([part.x for part in parts]), codes)


def _joint(sample: Sample, names: Sequence[str]) -> np.ndarray:
    """A number for each distinct combination of values."""
    codes = sample.codes[names[0]]
    for name in names[1:]:
        codes = np.unique_inverse(codes * len(codes) + sample.codes[name]).inverse_indices
    return codes


def _likely_speaker(sample: Sample, taken: Sequence[str], several: bool) -> str:
    """The column of most values that each hold for one run of rows, unless there are several files."""
    values = {
        name: codes.max()
        for name, codes in sample.codes.items()
        if name not in taken
        and not _SPEECH.search(key(name))
        and 0 < np.count_nonzero(np.diff(codes)) == codes.max() < len(codes) / 4
    }
    return max(values, key=values.__getitem__) if values and not several else "@file"


def _likely_label(sample: Sample, speaker: Sequence[str], owners: np.ndarray) -> str:
    """The column of fewest values that varies within speakers."""
    varying = [name for name in sample.codes if _joint(sample, [name, *speaker]).max() > owners.max()]
    return min(varying, key=lambda name: sample.codes[name].max(), default="COLUMN")
