"""How much each loose row counts, and for which class."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Float

from jemap.core.stats import Stats, accumulate, add_by, word_weights
from jemap.core.trust import Suspects
from jemap.groups import Rows, cuts
from jemap.jobs import Known, Unlabelled, anywhere, host
from jemap.population import Population
from jemap.tables.cells import Cells
from jemap.tables.covariates import speakers_design
from jemap.tables.keys import distinct, patterns
from jemap.tables.loose import POOL, TOKEN, TRUSTED, Loose, Sittings
from jemap.threads import serial_blas

NUMBERS_AT_ONCE = 1 << 23
NEGLIGIBLE = 1e-9  # a class with less of a speaker's unlabelled tokens than this does not count as heard


def sittings_of(model: Population, speakers: int, loose: Loose) -> tuple[Sittings, Loose]:
    """As this model sees them."""
    return Sittings.of(
        speakers, loose._replace(sessions=0 * loose.sessions) if model.pools_sessions else loose
    )


def blocks(cells: Cells, rows: Rows) -> Iterator[tuple[Rows, Loose]]:
    """Those of the speakers who have loose tokens, with them, as many at a time as fit easily in memory."""
    rows = np.sort(rows[cells.loose.sizes(rows) > 0])
    most = NUMBERS_AT_ONCE // cells.loose.width
    for first, last in pairwise(cuts(cells.loose.sizes(rows), most, 1 + most // cells.classes)):
        yield rows[first:last], cells.loose_of(rows[first:last])


def own_design(model: Population, speakers: int, loose: Loose) -> Float[np.ndarray, "P Q"]:
    """The speakers' own covariates, from whichever of their tokens had them."""
    design = loose.x[:, model.width :]
    sums = add_by(np.zeros((speakers, design.shape[1])), loose.owners, design, loose.weights)
    return speakers_design(model.covariates.covariates if model.covariates else (), sums)


def with_design(model: Population, loose: Loose, design: Float[np.ndarray, "P Q"]) -> Loose:
    """With their owners' covariates in place of those that came with them."""
    if model.covariates is None:
        return loose
    own = np.where(model.covariates.of_speaker, design[loose.owners], loose.x[:, model.width :])
    return loose._replace(x=np.column_stack([loose.x[:, : model.width], own]))


def words_weighed(model: Population, loose: Loose) -> Loose:
    if not model.word_share:
        return loose
    groups = distinct(loose.owners, loose.labels, loose.words)[1]
    return loose._replace(weights=word_weights(model.word_share, loose.words, groups, loose.weights))


def weighed(
    model: Population, cells: Cells, rows: Rows, labelled: Loose, twins: tuple[int, int] | None = None
) -> Float[np.ndarray, "L 1+D"]:
    """The count and the sum that each labelled row gives, in the model's coordinates and less its covariates' offsets.

    A token of one of the `twins` is trusted if it would be as the other.
    """
    found, labels = trust(model, cells, rows, labelled), labelled.labels
    if twins is not None:
        swapped = np.where(np.isin(labels, twins) & (labelled.kinds != TRUSTED), sum(twins) - labels, labels)
        found = np.maximum(found, trust(model, cells, rows, labelled._replace(labels=swapped)))
    weights = words_weighed(model, labelled._replace(weights=labelled.weights * found)).weights
    return weights[:, None] * np.column_stack([np.ones(len(weights)), model.adjusted(labelled.x, labels)])


def by_class(
    model: Population, known: Known, tokens: Loose, wanted: Bool[np.ndarray, " L"]
) -> tuple[Loose, Float[np.ndarray, " P"]]:
    """The `wanted` unlabelled rows, pooled by the classes that all suggest; and what each owner's token is worth."""
    unlabelled = Unlabelled(model.located(tokens.x), tokens.weights, tokens.sizes)
    found, lacking, parts = anywhere.guess_labels(model.guesser, known, unlabelled), patterns(tokens.x), []
    with serial_blas():
        for pieces in host.shares(model.guesser, known, unlabelled, found):
            totals: dict[int, Stats] = {}  # by the features that the tokens lack
            for rows, shares in pieces:
                for pattern in np.unique(lacking[rows]).tolist():
                    alike = lacking[rows] == pattern
                    some = accumulate(tokens.x[rows[alike]], shares[alike] * wanted[rows[alike], None])
                    totals[pattern] = some.plus(totals[pattern]) if pattern in totals else some
            for counts, sums in totals.values():
                (labels,) = np.nonzero(counts > NEGLIGIBLE * counts.sum())
                pools = tokens.take(np.full(len(labels), rows[0]))._replace(
                    labels=labels, weights=counts[labels]
                )
                parts.append(
                    pools._replace(
                        kinds=POOL + 0 * labels, words=0.0 * labels, x=sums[labels] / counts[labels, None]
                    )
                )
    return Loose.joined(*parts), found.worth


def trust(model: Population, cells: Cells, rows: Rows, labelled: Loose) -> Float[np.ndarray, " L"]:
    found = np.ones(len(labelled.x))
    if model.token_model is None or (labelled.kinds == TRUSTED).all():
        return found
    owners, labels, kinds, *_, weights, x = labelled
    first, places = distinct(owners, labels)
    whose, which = owners[first], labels[first]
    totals, heard = cells.totals_of(rows[whose], which), cells.counts(rows).sum(1)
    trusted = np.column_stack([totals[:, 0], model.project(totals[:, 1:])])
    # A token that another model found suspect is trusted if this one does not.
    cleared = np.where(kinds == TOKEN, model.suspicion(x, labels) <= 1, kinds == TRUSTED)
    x, pooled, doubtful = model.completed(model.adjusted(x, labels), labels), kinds == POOL, ~cleared
    if cleared.any():
        add_by(trusted, places[cleared], np.column_stack([found, x])[cleared], weights[cleared])
        np.add.at(heard, owners[cleared], weights[cleared])
    x, weights, pooled, places = (column[doubtful] for column in (x, weights, pooled, places))
    alone = np.where(pooled, weights, np.minimum(weights, 1))
    found[doubtful] = model.referee.trust(Suspects(x, weights, alone, places, which, whose, trusted, heard))
    return found
