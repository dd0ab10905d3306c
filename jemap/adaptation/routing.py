"""Adapting on several processes: each speaker's cells and loose tokens go to the one process that holds them."""

import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from jemap.adaptation.enrolment import Shares, add_summed
from jemap.adaptation.settling import by_group
from jemap.distributed import Team
from jemap.errors import JemapError
from jemap.population import Population
from jemap.tables.cells import Cells, Part
from jemap.tables.loose import TOKEN, UNNAMED
from jemap.tables.names import common_type, fingerprints, holders, spelled


def own_part(cells: Cells, team: Team) -> Cells:
    """This process's speakers, from profiles that are shared out already or of which all have a copy."""
    part, rows = Part(team.rank, team.size), cells.rows
    mine, summary = rows, None
    if cells.part != part:
        keys = cells.names.keys[rows]
        mine = rows[holders(keys, team.size) == team.rank]
        summary = [zlib.crc32(fingerprints(keys).data), np.float32(cells.tokens)]
    strays, summaries = zip(
        *team.gather([len(mine) < len(rows), summary], "sharing out profiles"), strict=True
    )
    if any(strays) and any(theirs != summaries[0] for theirs in summaries):
        raise JemapError(
            "the processes hold different profiles, which are not the parts that this many processes "
            "would save. Merge them, and give every process the result"
        )
    if cells.part == part:
        return cells
    kept = cells.emptied(part)
    kept.merge(cells, only=mine)
    return kept


def routed(model: Population, stream: Iterable[Shares], team: Team) -> Iterator[Shares]:
    """The evidence on this process's speakers, out of all the processes' tokens."""
    purpose = "adapting"
    _require_one_model(model, team)
    for shares in team.in_step(stream, purpose):
        cells = model.new_cells()
        rows, *columns = _summed(cells, shares) if shares else _nothing(cells)
        keys = cells.names.keys[rows]
        kind = common_type(team.gather(cells.names.type_name, purpose))
        keys, *columns = team.send(holders(keys, team.size), [keys, *columns], purpose)
        yield Shares(spelled(keys, kind), *columns)


def _summed(cells: Cells, shares: Shares) -> tuple[np.ndarray, ...]:
    """The columns of shares with the same effect, and rows for speakers: a cell stands as its average token."""
    rows = cells.admit(shares.speakers)
    add_summed(cells, rows, shares, summed := shares.summed(cells))
    ((_, (owners, labels, slots)),) = cells.blocks(2**62, 2**62)
    totals, loose = cells.totals[slots], by_group(shares.as_loose(rows, ~summed))
    codes = np.where((loose.kinds == TOKEN) & (loose.labels >= 0), -2 - loose.labels, loose.labels)
    silent = np.setdiff1d(cells.rows, owners)  # a speaker gets a profile even if their tokens weigh nothing
    averages = np.pad(totals[:, 1:] / totals[:, :1], [(0, 0), (0, cells.design)])
    parts = [
        (owners, averages, labels, totals[:, 0], *np.full((2, len(owners)), UNNAMED)),
        (loose.owners, loose.x, codes, loose.weights, loose.sessions, loose.words),
        (silent, *_nothing(cells, len(silent))[1:]),
    ]
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _nothing(cells: Cells, size: int = 0) -> tuple[np.ndarray, ...]:
    width = cells.width + cells.design
    return np.zeros(size, np.int64), np.zeros((size, width)), np.zeros(size, np.int64), *np.zeros((3, size))


def _require_one_model(model: Population, team: Team) -> None:
    """To rounding, since each machine may have worked it out for itself."""
    arrays = [
        array.ravel() for array in (*model.prior, model.class_probs, model.projection) if array is not None
    ]
    names = repr((model.classes.tolist(), model.features, model.scale, model.scoring, list(map(len, arrays))))
    sizes = [np.abs(array) @ np.linspace(1, 2, len(array)) for array in arrays]
    everyone = team.gather(sizes, f"adapting with the model {zlib.crc32(names.encode()):08x}")
    if not np.allclose(everyone, everyone[0], rtol=1e-10, atol=0):
        raise JemapError("the processes' priors differ. All must adapt with the same model and options")
