"""`jemap export`."""

from pathlib import Path
from typing import Annotated

import typer

from jemap.cli.inputs import load_profiles
from jemap.cli.outputs import check_output, write_means, write_rows
from jemap.errors import JemapError
from jemap.io.paths import is_kaldi


def export(
    stored: Annotated[Path, typer.Argument(metavar="PROFILES.jemap")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write here: .csv, .tsv, .parquet, or .ark or ark,scp:A,B for Kaldi matrices.",
        ),
    ] = None,
    normalise: Annotated[
        str | None, typer.Option(metavar="log-mean|lobanov", help="Normalise each speaker's means.")
    ] = None,
    discounted: Annotated[
        bool,
        typer.Option(
            "--discounted", help="List the tokens that count for under half, in place of the means."
        ),
    ] = False,
) -> None:
    """Write every speaker's class means, with 90% intervals.

    They are in the units that came in. A class that a speaker did not say has a count of 0.
    """
    from jemap.io.outputs import RESULTS

    archive = output if output and is_kaldi(str(output)) and not discounted else None
    if normalise and (archive or discounted):
        raise JemapError("--normalise is for a table of means, not for an archive or --discounted")
    check_output(None if archive else output, [stored], RESULTS)
    profiles = load_profiles(stored)
    if not len(profiles):
        raise JemapError(f"{stored} holds no speakers; make profiles with `jemap adapt`")
    if archive:
        write_means(profiles, archive)
    else:
        write_rows(profiles.export_discounted() if discounted else profiles.export(normalise), output)
