"""`jemap effects` and `jemap compare`."""

from pathlib import Path
from typing import Annotated

import typer

from jemap.cli import options
from jemap.cli.inputs import load_profiles
from jemap.cli.outputs import check_output, write_rows
from jemap.errors import JemapError


def effects(stored: options.Stored, output: options.Output = None) -> None:
    """Write what each covariate adds to each class and feature, with 90% intervals.

    They are on the model's scale, for one unit of a numeric covariate, or for a level against the first.
    """
    from jemap.adaptation import export
    from jemap.io.database import describe
    from jemap.io.outputs import RESULTS
    from jemap.model import Model

    check_output(output, [stored], RESULTS)
    write_rows(export.effects(Model(*describe(stored).model)), output)


def compare(
    stored: Annotated[Path, typer.Argument(metavar="PROFILES.jemap")],
    first: Annotated[str, typer.Argument(metavar="A", help="A class.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another class.")],
    output: options.Output = None,
) -> None:
    """Write, for each speaker, how far apart two classes are, and test whether they are the same.

    The difference is A less B, on the model's scale, with a 90% interval. A small p_same means that they differ.
    """
    from jemap.io.outputs import RESULTS

    check_output(output, [stored], RESULTS)
    if not len(profiles := load_profiles(stored)):
        raise JemapError(f"{stored} holds no speakers; make profiles with `jemap adapt`")
    write_rows(profiles.export_comparison(first, second), output)
