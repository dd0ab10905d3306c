"""Opening the files that a command is given, and telling the user what was read from them."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jemap.cli.console import counted, say, working
from jemap.cli.options import scale_name, split_names
from jemap.errors import JemapError
from jemap.io.paths import is_kaldi

if TYPE_CHECKING:
    from jemap.distributed import Team
    from jemap.io.choosing import Labels
    from jemap.io.source import Excerpt, Source
    from jemap.profiles import Profiles
    from jemap.tables.tokens import Tokens

FACTOR = ":factor"


class Kaldi(NamedTuple):
    """The options that go with Kaldi archives."""

    utt2spk: str | None = None
    alignments: Sequence[str] | None = None
    posteriors: Sequence[str] | None = None
    run_commands: bool = False


def open_inputs(
    inputs: Sequence[str],
    *,
    speaker: str | None = None,
    label: str | None = None,
    session: str | None = None,
    word: str | None = None,
    covariates: str | None = None,
    time: str | None = None,
    token: str | None = None,
    features: str | None = None,
    classes: str | None = None,
    sheet: str | None = None,
    keep: str | None = None,
    scale: str | None = None,
    profiles: Profiles | None = None,
    labels: Labels = "required",
    kaldi: Kaldi | None = None,
    name_frames: bool = False,
) -> Source:
    """Open tables or archives, to fit on or for `profiles`, and show what will be taken from them."""
    model = None if profiles is None else profiles.model
    scale = model.scale if model else scale_name(scale)
    kaldi = kaldi or Kaldi()
    source: Source
    if any(map(is_kaldi, inputs)):
        from jemap.io.kaldi import Archives

        if not all(map(is_kaldi, inputs)):
            raise JemapError("give tables or Kaldi archives, not both")
        if any([speaker, label, session, word, covariates, time, token, features, classes, keep, sheet]):
            raise JemapError("archives have no columns: use --utt2spk, and --alignments or --posteriors")
        if labels == "required" and not (kaldi.alignments or kaldi.posteriors):
            raise JemapError("the frames need classes: give --alignments or --posteriors")
        source = Archives(
            inputs,
            utt2spk=kaldi.utt2spk,
            alignments=() if labels == "ignored" else kaldi.alignments or (),
            posteriors=() if labels == "ignored" else kaldi.posteriors or (),
            run_commands=kaldi.run_commands,
            scale=scale,
            hard=model is None,
            name_frames=name_frames,
        )
    else:
        from jemap.io.choosing import Selection
        from jemap.io.tables import Tables

        if kaldi.utt2spk or kaldi.alignments or kaldi.posteriors:
            raise JemapError(
                "--utt2spk, --alignments and --posteriors go with features in .ark or .scp files"
            )
        selection = Selection(
            split_names(speaker),
            label,
            split_names(features),
            split_names(classes),
            split_names(keep),
            labels,
            scale,
            sheet,
            session,
            word,
            tuple(name.removesuffix(FACTOR) for name in split_names(covariates)),
            time,
            token,
            factors=tuple(
                name.removesuffix(FACTOR) for name in split_names(covariates) if name.endswith(FACTOR)
            ),
            keep_empty=profiles is not None and not name_frames,
        )
        if profiles is not None and model:
            known = profiles.knows, model.class_names.has
            selection = selection._replace(usual=model.columns, width=model.width, known=known)
        source = Tables(inputs, selection)
    say(source.describe())
    if session and model and model.carry_over is None:
        say("Note: the model was not fitted on sessions, so it pools them. They are kept apart for a refit.")
    return source


def rows(source: Source, may_be_empty: bool = False) -> Iterator[Excerpt]:
    """Read the source with a progress bar, and say at the end what could not be used."""
    with working("Reading") as step:
        for batch in source.rows():
            step(f"Read {counted(source.used, 'token')}", batch.done)
            yield batch
    reasons = ", ".join(f"{number:,} {why}" for why, number in (+source.left_out).most_common(5))
    reasons += ", and others" if len(+source.left_out) > 5 else ""
    files = source.paths[0] if len(source.paths) == 1 else "the input"
    if not (source.used or may_be_empty):
        raise JemapError(
            f"{files} has no usable rows: {reasons}" if reasons else f"{files} has no rows of tokens"
        )
    if reasons:
        say(f"Left out {counted(source.left_out.total(), 'row')}: {reasons}.")
    if lacking := ", ".join(f"{name} in {number:,}" for name, number in (+source.lacking).most_common(5)):
        say(f"Some tokens give only the features that they have. Most often missing: {lacking}.")


def own_batches(source: Source, team: Team) -> Iterator[Tokens]:
    """The usable tokens of this process's share of the files, which among several processes may have none."""
    listing = zlib.crc32(b"\0".join(map(os.fsencode, source.paths)))
    if len(set(team.gather(listing, "sharing out files"))) > 1:
        raise JemapError("the processes were given different files; give all the files to every process")
    source.share(team.rank, team.size)
    return (batch.tokens for batch in rows(source, may_be_empty=team.size > 1) if len(batch.tokens.x))


def gather(source: Source) -> Tokens:
    """All the tokens of a source that has a label for each."""
    import numpy as np
    import pyarrow as pa

    from jemap.cli.repeats import files_read
    from jemap.distributed import ALONE
    from jemap.tables.tokens import Tokens

    batches = list(own_batches(source, ALONE))
    files_read(source, ALONE)

    def joined(parts: Sequence[pa.Array | None]) -> pa.Array | None:
        if all(part is None for part in parts):
            return None
        whole = [
            pa.nulls(len(batch.x)) if part is None else part
            for part, batch in zip(parts, batches, strict=True)
        ]
        alike = len({part.type for part in whole}) == 1
        return pa.concat_arrays(whole if alike else [part.cast(pa.string()) for part in whole])

    x, *columns, given = zip(*batches, strict=True)
    covariates = {
        name: joined([(part or {}).get(name) for part in given]) for name in source.columns.covariates
    }
    return Tokens._make([np.concatenate(x, dtype=np.float64), *map(joined, columns), covariates or None])


def load_profiles(path: Path, in_memory: bool = False) -> Profiles:
    """The profiles in a file or a store. A bare model gives profiles of nobody."""
    from jemap.io.sqlite import is_database
    from jemap.model import load
    from jemap.profiles import Profiles
    from jemap.serving import Store

    if is_database(path) and not in_memory:
        return Store(path)
    try:
        stored = load(path)
    except JemapError as error:
        if path.suffix in (".jemap", ".db"):
            raise
        raise JemapError(f"{error}. The .jemap file comes first, before any tokens") from error
    return stored if isinstance(stored, Profiles) else Profiles(stored)
