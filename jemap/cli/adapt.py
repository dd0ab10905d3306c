"""`jemap adapt`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jemap.cli import options
from jemap.cli.console import say, working
from jemap.cli.inputs import Kaldi, load_profiles, open_inputs, own_batches
from jemap.cli.outputs import Kind, check_output, save_profiles, write_means
from jemap.cli.process import joined
from jemap.errors import JemapError

if TYPE_CHECKING:
    from jemap.tables.tokens import Tokens


def adapt(
    stored: Annotated[Path, typer.Argument(metavar="FILE.jemap", help="A model, or profiles to add to.")],
    inputs: options.Inputs,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="PROFILES.jemap",
            help="Store the profiles here, which may be where they came from. FILE.ark gets only the means.",
        ),
    ],
    unlabelled: Annotated[bool, typer.Option("--unlabelled", help="Use no labels.")] = False,
    partly_labelled: Annotated[
        bool, typer.Option("--partly-labelled", help="Also learn from rows whose label is empty.")
    ] = False,
    weight: Annotated[
        float, typer.Option(metavar="W", help="Count each token as W tokens, as for frames that overlap.")
    ] = 1.0,
    decay: Annotated[
        float, typer.Option(metavar="F", help="First multiply the weight of all earlier tokens by F.")
    ] = 1.0,
    speaker: options.Speaker = None,
    label: options.Label = None,
    features: options.Features = None,
    classes: options.Classes = None,
    utt2spk: options.Utt2spk = None,
    alignments: options.Alignments = None,
    posteriors: options.Posteriors = None,
    run_commands: options.RunCommands = False,
    process: options.Process = None,
) -> None:
    """Make or add to speakers' profiles from their tokens."""
    from jemap.io.atomic import locked

    if not 0 < weight < math.inf:
        raise JemapError(f"--weight must be a number above zero, not {weight}")
    if unlabelled and partly_labelled:
        raise JemapError("give --unlabelled or --partly-labelled, not both")
    only_means = output.suffix == ".ark"
    with joined(process) as team, ExitStack() as locks:
        writes = team.rank == 0 or team.own(output) != output
        if only_means and not writes:
            raise JemapError("each process writes an archive of its own: put {process} in the name")
        if writes:
            kind: Kind = "results" if only_means else "profiles"
            check_output(team.own(output), [team.own(stored)] if only_means else [], kind)
        # The lock covers loading too, or a second command adding to the same file would undo this one.
        # The first process locks first, or two teams could each hold a part that the other waits for.
        for turn in (team.rank == 0, team.rank > 0):
            if turn and writes and not only_means:
                locks.enter_context(locked(team.own(output)))
            team.wait("locking")
        profiles = load_profiles(stored)
        source = open_inputs(
            inputs,
            speaker=speaker,
            label=label,
            features=features,
            classes=classes,
            model=profiles.model,
            labels="ignored" if unlabelled else "optional" if partly_labelled else "required",
            kaldi=Kaldi(utt2spk, alignments, posteriors, run_commands),
        )
        if only_means:
            check_output(team.own(output), source.paths)
        profiles.decay(decay)
        with working("Adapting"):
            profiles.enrol(_weighted(own_batches(source, team), weight))
        if not any(team.gather(source.used > 0, "counting tokens")):
            raise JemapError("the input has no usable rows")
        if source.left_out["with no label"]:
            say("To learn from rows with no label too, use --partly-labelled.")
        if only_means:
            write_means(profiles, team.own(output))
        else:
            save_profiles(profiles, output, [stored])


def _weighted(stream: Iterable[Tokens], weight: float) -> Iterator[Tokens]:
    import numpy as np

    for tokens in stream:
        given = np.ones(len(tokens.x)) if tokens.weights is None else tokens.weights
        yield tokens._replace(weights=weight * given)
