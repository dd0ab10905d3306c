"""`jemap plot`."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jemap.cli.console import say
from jemap.cli.inputs import gather, load_profiles, open_inputs
from jemap.cli.options import split_names
from jemap.cli.outputs import check_output
from jemap.errors import JemapError

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa
    from matplotlib.figure import Figure

    from jemap.profiles import Profiles

FORMATS = (".png", ".svg", ".pdf")


def plot(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Profiles, a model, or a .json file from jemap evaluate.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="A .png, .svg or .pdf file.")
    ],
    speaker: Annotated[
        str | None, typer.Option(metavar="ID", help="The speaker to draw. By default, the first.")
    ] = None,
    tokens: Annotated[
        list[str] | None, typer.Option(metavar="TABLE", help="Draw the speaker's tokens from this table too.")
    ] = None,
    features: Annotated[str | None, typer.Option(metavar="X,Y", help="The features to draw.")] = None,
    classes: Annotated[str | None, typer.Option(metavar="A,B,...", help="The classes to draw.")] = None,
    over: Annotated[
        str | None,
        typer.Option(
            metavar="COVARIATE", help="Draw one class, or a --pair, over this covariate of speakers."
        ),
    ] = None,
    pair: Annotated[
        str | None, typer.Option(metavar="A,B", help="Draw how far apart speakers keep two classes.")
    ] = None,
) -> None:
    """Draw a speaker, a class or a pair across speakers, a model's correlations, or an evaluation's curves."""
    if find_spec("matplotlib") is None:
        raise JemapError("plots need matplotlib: pip install 'jemap[plot]'")
    if output.suffix.lower() not in FORMATS:
        raise JemapError(f"the name {output} must end in one of {', '.join(FORMATS)}")
    from matplotlib import pyplot

    from jemap.io.outputs import DRAWN_BY, PICTURE, writing

    check_output(output, [file], PICTURE)
    pyplot.switch_backend("agg")
    if file.suffix == ".json":
        if speaker or tokens or features or classes or over or pair:
            raise JemapError(
                "an evaluation's curves take no --speaker, --tokens, --features, --classes, --over or --pair"
            )
        figure = _evaluation(file)
    elif over or pair:
        if speaker or tokens:
            raise JemapError("a picture of all the speakers takes no --speaker or --tokens")
        figure = _across(file, over, split_names(pair), split_names(features), split_names(classes))
    else:
        figure = _stored(file, speaker, tokens, split_names(features), split_names(classes))
    with writing(output, PICTURE) as picture:
        figure.savefig(picture, format=output.suffix[1:].lower(), dpi=150, metadata={"Creator": DRAWN_BY})
    pyplot.close(figure)
    say(f"Wrote {output}.")


def _evaluation(file: Path) -> Figure:
    from jemap import plots
    from jemap.evaluation import Evaluation

    try:
        return plots.curves(Evaluation.from_json(file.read_bytes()))
    except JemapError as error:
        raise JemapError(f"{file}: {error}") from error


def _across(
    file: Path, over: str | None, pair: tuple[str, ...], features: tuple[str, ...], classes: tuple[str, ...]
) -> Figure:
    from jemap import plots

    if not len(profiles := load_profiles(file)):
        raise JemapError(f"{file} holds no speakers: make profiles with jemap adapt")
    if len(pair) == 2 and not (features or classes):
        return plots.pair(profiles, pair[0], pair[1], over)
    if over and len(classes) == 1 and not pair:
        return plots.change(profiles, classes[0], over, features=features or None)
    raise JemapError(
        "give --pair two classes, and no --classes or --features; or give --over, and --classes one class"
    )


def _stored(
    file: Path,
    speaker: str | None,
    tables: list[str] | None,
    features: tuple[str, ...],
    classes: tuple[str, ...],
) -> Figure:
    from jemap import plots
    from jemap.io.database import describe
    from jemap.model import Model, load

    header = describe(file)
    if not header.speakers:
        if speaker is not None or tables:
            raise JemapError(f"{file} holds no speakers: make profiles with jemap adapt")
        if len(features) > 1:
            raise JemapError("correlations are of one feature, or of all: give --features one name, or none")
        return plots.correlations(Model(*header.model), *features, classes=classes or None)
    profiles = load_profiles(file) if speaker is None else load(file, [speaker])
    if speaker is None:
        speaker = str(profiles.speakers[0])
        say(f"Drawing speaker {speaker!r}. --speaker chooses another.")
    dots = _tokens_of(speaker, tables, profiles) if tables else ()
    return plots.adaptation(profiles, speaker, *dots, features=features or None, classes=classes or None)


def _tokens_of(speaker: str, tables: list[str], profiles: Profiles) -> tuple[np.ndarray, pa.Array]:
    from jemap.tables import arrow
    from jemap.tables.inputs import hard_labels
    from jemap.tables.names import Names

    tokens = gather(open_inputs(tables, profiles=profiles))
    theirs = Names(arrow.from_list([speaker])).find(tokens.speakers) == 0
    if not theirs.any():
        raise JemapError(f"--tokens has no rows of speaker {speaker!r}")
    return tokens.x[theirs], hard_labels(tokens).filter(arrow.from_numpy(theirs))
