"""`jemap adapt`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jemap.cli import options
from jemap.cli.console import counted, say, working
from jemap.cli.inputs import Kaldi, load_profiles, open_inputs, own_batches
from jemap.cli.outputs import check_means, check_output, is_same_store, save_profiles, write_means
from jemap.cli.process import joined
from jemap.errors import JemapError
from jemap.io.paths import is_kaldi

if TYPE_CHECKING:
    from jemap.io.choosing import Labels
    from jemap.tables.tokens import Tokens


def adapt(
    stored: Annotated[
        Path, typer.Argument(metavar="FILE.jemap", help="A model, or profiles or a store to add to.")
    ],
    inputs: options.Inputs,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="PROFILES.jemap",
            help="Store the profiles here, even in place. NAME.db is a store; FILE.ark gets only the means.",
        ),
    ],
    unlabelled: Annotated[bool, typer.Option("--unlabelled", help="Use no labels.")] = False,
    partly_labelled: Annotated[
        bool, typer.Option("--partly-labelled", help="Also learn from rows whose label is empty.")
    ] = False,
    weight: Annotated[
        float | None,
        typer.Option(metavar="W", help="Count each token as W tokens, as for frames that overlap."),
    ] = None,
    decay: Annotated[
        float | None, typer.Option(metavar="F", help="First multiply the weight of all earlier tokens by F.")
    ] = None,
    speaker: options.Speaker = None,
    label: options.Label = None,
    session: options.Session = None,
    word: options.Word = None,
    time: options.Time = None,
    token: options.Token = None,
    features: options.Features = None,
    classes: options.Classes = None,
    sheet: options.Sheet = None,
    utt2spk: options.Utt2spk = None,
    alignments: options.Alignments = None,
    posteriors: options.Posteriors = None,
    run_commands: options.RunCommands = False,
    process: options.Process = None,
) -> None:
    """Make or add to speakers' profiles from their tokens."""
    from jemap.adaptation.saving import holding
    from jemap.cli import repeats
    from jemap.io.outputs import PROFILES
    from jemap.profiles import Profiles
    from jemap.serving import Store

    if weight is not None and not 0 < weight < math.inf:
        raise JemapError(f"--weight must be a number above zero, not {weight}")
    if unlabelled and partly_labelled:
        raise JemapError("give --unlabelled or --partly-labelled, not both")
    only_means, meant = is_kaldi(str(output)), weight is not None or decay is not None
    labels: Labels = "ignored" if unlabelled else "optional" if partly_labelled else "required"
    with joined(process) as team, ExitStack() as locks:
        if only_means and team.size > 1 and team.own(output) == output:
            raise JemapError("each process writes an archive of its own: put {process} in the name")
        # Locked while loading too, so that commands that add to one speaker wait for each other.
        if not only_means:
            writes = team.rank == 0 or team.own(output) != output
            check_output(team.own(output) if writes else None, [], PROFILES)
            locks.enter_context(holding(output, team))
        in_place = is_same_store(stored, output) and team.size == 1
        earlier = load_profiles(stored, in_memory=not in_place)
        profiles = Profiles(earlier.model) if in_place else earlier
        source = open_inputs(
            inputs,
            speaker=speaker,
            label=label,
            session=session,
            word=word,
            time=time,
            token=token,
            features=features,
            classes=classes,
            sheet=sheet,
            profiles=earlier,
            labels=labels,
            kaldi=Kaldi(utt2spk, alignments, posteriors, run_commands),
        )
        if only_means:
            check_means(profiles, team.own(output), source.paths)
        if decay is not None:
            profiles.decay(decay)
        with working("Adapting"):
            profiles.enrol(_weighted(own_batches(source, team), weight))
        if not any(team.gather(source.used > 0, "counting tokens")):
            raise JemapError("the input has no usable rows")
        files = repeats.files_read(source, team, meant)
        records = repeats.records(files, options.split_names(classes), labels)
        if not (meant or in_place):
            repeats.require_new(files, records, profiles, stored, team)
        profiles.cells.hold_files(records)
        if source.left_out["with no label"]:
            say("To learn from rows with no label too, use --partly-labelled.")
        if only_means:
            write_means(profiles, team.own(output))
        elif isinstance(earlier, Store):
            with earlier.transaction():  # only now, so that others need not wait while the tokens are read
                if not meant:
                    repeats.require_new_to(earlier, files, profiles)
                if decay is not None:
                    earlier.decay(decay)
                earlier.merge(profiles)
            say(
                f"Added to {output}: {counted(len(profiles), 'speaker')}, {counted(profiles.tokens, 'token')}."
            )
        else:
            save_profiles(profiles, output)


def _weighted(stream: Iterable[Tokens], weight: float | None) -> Iterator[Tokens]:
    import numpy as np

    for tokens in stream:
        given = np.ones(len(tokens.x)) if tokens.weights is None else tokens.weights
        yield tokens._replace(weights=given * (weight or 1))
