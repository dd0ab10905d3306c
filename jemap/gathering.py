"""Keeping the words and covariates of a stream of tokens, and gathering a study in memory to be fitted."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jemap.distributed import ALONE, Team
from jemap.errors import JemapError
from jemap.learn import Batch, Corpus, Settings
from jemap.learn.effects import require_room
from jemap.learn.study import Studied, Study, learn_study
from jemap.tables import arrow
from jemap.tables.covariates import Covariate, as_numbers
from jemap.tables.loose import group_keys
from jemap.tables.names import Names
from jemap.tables.tokens import Tokens

MOST_NUMBERS = 1 << 25  # in a study's features and design. A larger one is fitted on some of its speakers
MOST_SPEAKERS = 20_000


class Contexts:
    def __init__(self) -> None:
        self._levels: dict[str, Names | None] = {}  # None for a numeric covariate
        self._has_words = self._lacks_features = False

    def add(self, tokens: Tokens, x: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N V"]:
        """Columns to be kept: if there are any, each token's word, and then its covariates' values or levels."""
        self._has_words |= tokens.words is not None
        self._lacks_features |= bool(np.isnan(x.sum()))
        if tokens.words is None and not tokens.covariates:
            return np.zeros((len(x), 0))
        given, columns = tokens.covariates or {}, [group_keys(tokens.words, len(x))]
        self._levels = self._levels or {
            name: None if pa.types.is_floating(given[name].type) else Names() for name in given
        }
        if given.keys() != self._levels.keys():
            raise JemapError(f"every batch needs the same covariates: {', '.join(self._levels)}")
        for name, levels in self._levels.items():
            numbers = (
                arrow.to_numpy(as_numbers(name, given[name]), np.nan)
                if levels is None
                else levels.add(given[name])
            )
            columns.append(numbers)
        return np.column_stack(columns)

    def agreed(self, team: Team, with_words: bool) -> tuple[list[Covariate], bool]:
        """All the processes' covariates; and whether there are any, or words, or missing features."""
        own = {name: None if levels is None else _texts(levels) for name, levels in self._levels.items()}
        everyone = team.gather(
            [own, self._lacks_features or (with_words and self._has_words)], "comparing covariates"
        )
        known: list[dict] = [theirs for theirs, _ in everyone]
        first = max(known, key=len)
        covariates = [Covariate(name, None) for name in first]
        for place, name in enumerate(first):
            if first[name] is not None:
                levels = {level for theirs in known for level in theirs.get(name) or ()}
                covariates[place] = Covariate(name, tuple(sorted(levels)))
        return covariates, bool(covariates) or any(special for _, special in everyone)

    def learn(
        self,
        corpus: Corpus,
        kept: Iterable[np.ndarray],
        covariates: Sequence[Covariate],
        features: Sequence[str],
        settings: Settings,
    ) -> Studied:
        """Every process gathers the same tokens, and all take the first one's result."""
        require_room(covariates, corpus.classes)
        team, width = corpus.team, sum(len(one.columns) for one in covariates)
        (tokens,) = team.total([np.array(1.0 * sum(len(batch.x) for batch in corpus.batches()))])
        people = np.arange(corpus.speakers) if corpus.people is None else corpus.people
        speakers = people.max() + 1
        most = min(
            MOST_SPEAKERS, max(int(speakers * MOST_NUMBERS / (tokens * (corpus.features + width))), 50)
        )
        drawn = (np.random.default_rng(0).permutation(speakers) < most)[people]
        parts = [
            (np.zeros((0, corpus.features)), *np.zeros((2, 0), np.int64), np.zeros(0), np.zeros((0, width)))
        ]
        for batch, columns in zip(corpus.batches(), kept, strict=True):
            rows = drawn[batch.owners] & ~np.isnan(batch.x).all(1)
            words = columns[rows, 0] if columns.size else np.zeros(rows.sum())
            parts.append((*batch.take(rows)[:3], words, self._design(covariates, columns[rows, 1:])))
        x, labels, owners, words, design = team.send(
            None, [*map(np.concatenate, zip(*parts, strict=True))], "gathering"
        )
        for column in np.flatnonzero(np.isnan(x).all(0))[:1]:
            raise JemapError(
                f"the feature {features[column] if features else column!r} is missing in every token; leave it out"
            )
        order, (present, owners) = np.lexsort([*x.T[2::-1], labels, owners]), np.unique_inverse(owners)
        study = Study(Batch(x, labels, owners).take(order), words[order], design[order], covariates)
        own = corpus._replace(
            speakers=len(present), team=ALONE, people=None if corpus.people is None else people[present]
        )
        studied = _of_first_process(learn_study(study, own, settings), team)
        notes = (f"fitted on a random {most:,} of the {speakers:,} speakers",) * bool(most < speakers)
        report = studied.fit.report._replace(
            speakers=int(speakers), tokens=int(tokens), notes=notes + studied.fit.report.notes
        )
        return studied._replace(fit=studied.fit._replace(report=report))

    def _design(
        self, covariates: Sequence[Covariate], columns: Float[np.ndarray, "N V"]
    ) -> Float[np.ndarray, "N Q"]:
        parts = [np.zeros((len(columns), 0))]
        for one, values in zip(covariates, columns.T, strict=True):
            if (levels := self._levels[one.name]) is None:
                parts.append(one.design(arrow.from_numpy(values)))
            else:
                parts.append(
                    one.design(
                        arrow.from_list(_texts(levels)).take(
                            arrow.from_numpy(values.astype(int), values >= 0)
                        )
                    )
                )
        return np.concatenate(parts, axis=1)


def _of_first_process(studied: Studied, team: Team) -> Studied:
    """Its numbers, which machines may round differently. Names and counts are the same everywhere."""
    leaves, structure = jax.tree.flatten(studied)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | float)]
    for place, first in zip(places, team.first([np.asarray(leaves[place]) for place in places]), strict=True):
        leaves[place] = float(first) if isinstance(leaves[place], float) else first
    return jax.tree.unflatten(structure, leaves)


def column_means(corpus: Corpus) -> Float[np.ndarray, " D"]:
    totals = np.zeros((2, corpus.features))
    for batch in corpus.batches():
        totals += np.nansum(batch.x, 0), (~np.isnan(batch.x)).sum(0)
    return np.divide(*corpus.team.total([totals])[0])


def _texts(levels: Names) -> list[str]:
    return levels.take(np.arange(len(levels))).cast(pa.string()).to_pylist()
