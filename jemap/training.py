"""From named tokens to a model: number the speakers and classes, and hand the corpus to the fit."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from jemap import learn
from jemap.core.scoring import has_room_for_table
from jemap.costs import class_probabilities
from jemap.distributed import Team, current
from jemap.errors import JemapError
from jemap.gathering import Contexts, column_means
from jemap.learn.study import Studied
from jemap.model import Model
from jemap.population import numbered_features
from jemap.tables.features import WORD
from jemap.tables.frames import as_corpus
from jemap.tables.inputs import (
    Context,
    check,
    describe,
    hard_labels,
    listed,
    name_of,
    private,
)
from jemap.tables.keys import KeyIndex
from jemap.tables.loose import group_keys
from jemap.tables.names import Ids, Names, common_type, holders, spelled
from jemap.tables.scales import mixes, rescale, scale_named
from jemap.tables.spill import Shelf
from jemap.tables.tokens import Columns, Tokens


def fit(
    x: Any,
    labels: Any,
    speakers: Any,
    *,
    sessions: Any = None,
    words: Any = None,
    covariates: Any = None,
    hyperprior: float | str | None = "auto",
    noise: str = "auto",
    class_probs: Any = None,
    scale: str | None = None,
    structure: str = "full",
    progress: Callable[[str], None] | None = None,
) -> Model:
    """Learn from labelled tokens of many speakers how speakers differ.

    Args:
        x: (tokens, features), as an array, a list of rows, or a frame of features. Of a frame that
            holds `labels` or `speakers` too, columns that plainly are no measurements are passed over.
        labels, speakers: a string or an integer for each token.
        sessions: likewise, each token's recording session. The fit learns how much of a speaker carries over.
        words: likewise each token's word, so that repeats count for less. By default, a frame's column `word`.
        covariates: a frame or dict with a row for each token, of numbers or text. They may be speakers' or tokens'.
        hyperprior: how many speakers' worth of pull S0 gets towards its structured centre. "auto"
            chooses on held-out speakers, and None is plain maximum likelihood.
        noise: "tied" for one token covariance, "class" for one a class, or "auto" for between the two.
        class_probs: "equal", a mapping from class, or a sequence. The default is the corpus's frequencies.
        scale: "log" or "bark", for features that are frequencies.
        structure: "map", "shift" or "eigenvoices" restricts the prior, to give a baseline.
        progress: called with a few words as each stage begins.

    Under `jax.distributed`, each process gives its share of the tokens, and all get the same model.
    """
    with current().together():
        tokens, features, notes = as_corpus(x, labels, speakers, Context(sessions, words, covariates))
    word = name_of(words) or (None if tokens.words is None else WORD)
    speaker = name_of(speakers)
    columns = Columns(
        features,
        (speaker,) if speaker else (),
        name_of(labels),
        name_of(sessions),
        word,
        tuple(tokens.covariates or ()),
    )
    options = {"hyperprior": hyperprior, "noise": noise, "structure": structure, "progress": progress}
    return _fit([tokens], columns, class_probs, scale, options, notes)


def fit_batches(
    source: Callable[[], Iterable[Tokens]],
    columns: Columns,
    *,
    class_probs: Any = None,
    scale: str | None = None,
    **options: Any,
) -> Model:
    """`fit` from a stream, which is read once. What does not fit in memory waits in a temporary file."""

    # Lazily, so that a failure to open the source is raised where the team hears of it.
    def stream() -> Iterator[Tokens]:
        yield from map(private, source())

    return _fit(stream(), columns, class_probs, scale, options)


def _fit(
    stream: Iterable[Tokens],
    columns: Columns,
    class_probs: Any,
    scale: str | None,
    options: dict[str, Any],
    notes: tuple[str, ...] = (),
) -> Model:
    team, classes, speakers, kept = current(), Names(), Names(), []
    features: tuple[str, ...] = ()
    sittings, contexts = KeyIndex(), Contexts()  # a sitting is a speaker and a session
    with team.together(), closing(Shelf()) as shelf:
        scale_named(scale)
        settings = learn.Settings(**options, tracks=bool(columns.time))
        # In step, so that a process that meets bad input stops the others at once.
        purpose = f"fitting with {settings}, {scale}, {class_probs}"
        for tokens in filter(None, team.in_step(stream, purpose)):
            check(tokens)
            if len(tokens.x):
                features = columns.features or numbered_features(tokens.x.shape[1])
                labels = classes.add(hard_labels(tokens))
                learn.check_size(len(classes), tokens.x.shape[1])
                x = rescale(tokens.x, scale, features, describe(tokens))
                owners = _numbered(sittings, speakers.add(tokens.speakers), tokens.sessions)
                kept.append([shelf.put(array) for array in (x, labels, owners, contexts.add(tokens, x))])
        columns, width = _agreed(columns, features, team)
        # Sorted, so that the model does not depend on the order of the rows.
        (names, ranks), (_, places) = _sorted(classes, team), _sorted(speakers, team, as_text=True)
        people, places = _in_order(sittings, places, team)
        named = any(team.gather(sittings.keys[:, 1:].any(), "fitting"))
        if class_probs is not None:
            class_probs = class_probabilities(class_probs, names.to_pylist())

        def batches() -> Iterator[learn.Batch]:
            for x, labels, owners, _ in kept:
                yield learn.Batch(np.asarray(x[:], np.float64), ranks[labels[:]], places[owners[:]])

        with np.errstate(divide="ignore"):
            zero = float(scale_named(scale).forward(np.zeros(())))
        corpus = learn.Corpus(batches, len(people), len(names), width, team, zero, people if named else None)
        covariates, is_study = contexts.agreed(team, with_words=not settings.plain)
        if is_study:
            studied = contexts.learn(corpus, (part[-1][:] for part in kept), covariates, features, settings)
        else:
            studied = Studied(learn.learn(corpus, settings), None, None)
        found = studied.fit
        fill = column_means(corpus) if mixes(found.projection) else None
    class_probs = found.frequencies if class_probs is None else class_probs
    scoring = "table" if not settings.plain and has_room_for_table(found.prior) else "exact"
    report = found.report._replace(notes=notes + found.report.notes)
    columns = columns._replace(word=columns.word if studied.word_share is not None else None)
    learned = found.token_model, found.carry_over, studied.word_share, studied.effects, fill
    return Model(found.prior, names, class_probs, columns, scale, found.projection, report, scoring, *learned)


def _numbered(
    sittings: KeyIndex, speakers: Int[np.ndarray, " N"], sessions: Ids | None
) -> Int[np.ndarray, " N"]:
    """Each token's sitting."""
    keys = np.column_stack([speakers, group_keys(sessions, len(speakers))])
    return sittings.add(keys.astype(np.uint64))


def _in_order(sittings: KeyIndex, places: Int[np.ndarray, " P"], team: Team) -> tuple[np.ndarray, np.ndarray]:
    """The speaker's place for each of all the processes' sittings, in order; and the place of each of this one's."""
    keys = np.column_stack([sittings.keys[:, 0], sittings.keys[:, -1]])
    keys[:, 0] = places[keys[:, 0]]
    (everyone,), index = team.send(None, [keys], "numbering sessions"), KeyIndex()
    index.add(everyone[np.lexsort(everyone.T[::-1])])
    return index.keys[:, 0].astype(np.intp), index.find(keys)


def _agreed(columns: Columns, features: tuple[str, ...], team: Team) -> tuple[Columns, int]:
    """The columns and the number of features of the processes that have tokens."""
    everyone: list[Any] = team.gather([features, columns], "comparing features")
    found = [theirs for theirs in everyone if theirs[0]]
    if not found:
        raise JemapError("there are no tokens to fit on")
    first, given = found[0]
    for other, _ in found:
        if tuple(other) != tuple(first):
            raise JemapError(f"the processes' features differ: {listed(first)} and {listed(other)}")
    return Columns._make(tuple(one) if isinstance(one, list) else one for one in given), len(first)


def _sorted(names: Names, team: Team, as_text: bool = False) -> tuple[pa.Array, Int[np.ndarray, " N"]]:
    """All the processes' ids in order, and the place among them of each of this one's."""
    if team.size == 1:
        return names.sorted(as_text)
    # An id may be known to every process. Its holder drops the repeats, before all are told of it.
    kind = common_type(team.gather(names.type_name, "numbering ids"))
    (keys,) = team.send(holders(names.keys, team.size), [names.keys], "numbering ids")
    (keys,) = team.send(None, [Names(spelled(keys, kind)).keys], "numbering ids")
    ids = spelled(keys, kind)
    ids = ids.take(pc.sort_indices(ids.cast(pa.large_string()) if as_text else ids))
    found, places = names.find(ids), np.empty(len(names), np.int64)
    places[found[found >= 0]] = np.flatnonzero(found >= 0)
    return ids, places
