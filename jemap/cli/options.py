"""Options that several commands share."""

import csv
import math
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from jemap.errors import JemapError


class Scales(StrEnum):
    linear = "linear"
    log = "log"
    bark = "bark"


class Noises(StrEnum):
    auto = "auto"
    tied = "tied"
    each = "class"


class Frequencies(StrEnum):
    corpus = "corpus"
    equal = "equal"


def scale_name(scale: str | None) -> str | None:
    """The value of --scale, as models take it."""
    return None if scale in (None, "linear") else str(scale)


def fit_options(scale: str | None, class_probs: str, hyperprior: str, noise: str) -> dict[str, Any]:
    """The options, as keywords of `jemap.fit`."""
    return {
        "scale": scale_name(scale),
        "class_probs": "equal" if class_probs == "equal" else None,
        "hyperprior": _strength(hyperprior),
        "noise": str(noise),
    }


def _strength(text: str) -> float | str | None:
    if text.lower() in ("auto", "none"):
        return "auto" if text.lower() == "auto" else None
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise JemapError(f"--hyperprior must be auto, none or a number of speakers, not {text!r}")


def _read_config(context: typer.Context, path: Path | None) -> Path | None:
    """Make the file's settings the defaults, so that they are checked as options are, and yield to them."""
    if path is None:
        return None
    import tomllib

    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise typer.BadParameter(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from error
    commands = getattr(context.find_root().command, "commands", {})
    known = {option.name for option in commands.get("fit", context.command).params} - {
        "inputs",
        "output",
        "config",
        "process",
    }
    repeatable = {option.name for option in context.command.params if option.multiple}
    context.default_map = {}
    for key, value in settings.items():
        if (name := key.replace("-", "_")) not in known:
            choices = ", ".join(sorted(name.replace("_", "-") for name in known))
            raise typer.BadParameter(f"{path} sets {key!r}, which is not one of {choices}")
        if name in repeatable:
            context.default_map[name] = list(map(str, value if isinstance(value, list) else [value]))
        else:
            context.default_map[name] = (
                ",".join(map(_quoted, value)) if isinstance(value, list) else str(value)
            )
    return path


def _quoted(name: object) -> str:
    return '"' + str(name).replace('"', '""') + '"'


def split_names(names: str | None) -> tuple[str, ...]:
    """Split `A,B`. A name that holds a comma goes in double quotes."""
    return tuple(
        name.strip() for row in csv.reader([names or ""], skipinitialspace=True) for name in row if name
    )


Inputs = Annotated[
    list[str],
    typer.Argument(
        metavar="TABLE", help="CSV, TSV, Praat, Excel or Parquet tables, folders of them, or Kaldi archives."
    ),
]
Stored = Annotated[Path, typer.Argument(metavar="FILE.jemap", help="A model, profiles, or a store.")]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here, not to standard output.")
]
Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.toml", callback=_read_config, is_eager=True, help="Take options from this file."
    ),
]
Speaker = Annotated[
    str | None,
    typer.Option(
        metavar="COL,...", help="The columns that name the speaker; @file and @folder are the file's."
    ),
]
Session = Annotated[
    str | None,
    typer.Option(metavar="COL", help="The column that names the recording session, or @file or @folder."),
]
Word = Annotated[
    str | None,
    typer.Option(metavar="COL", help="The column that names the word, or none. By default, `word`."),
]
Covariates = Annotated[
    str | None,
    typer.Option(
        metavar="COL,...",
        help="Columns that describe speakers or tokens. COL:factor makes numbers categories.",
    ),
]
Time = Annotated[
    str | None,
    typer.Option(metavar="COL", help="Rows are time points, by this column; or none if they are tokens."),
]
Token = Annotated[
    str | None, typer.Option(metavar="COL", help="With --time, the column that names the token.")
]
Sheet = Annotated[
    str | None, typer.Option(metavar="NAME", help="The sheet of a workbook, by name or number.")
]
Label = Annotated[str | None, typer.Option(metavar="COL", help="The column that names the class.")]
Features = Annotated[
    str | None,
    typer.Option(metavar="COL,...", help="The columns of measurements; a pattern such as 'c*' works."),
]
Classes = Annotated[str | None, typer.Option(metavar="A,B,...", help="Leave out rows with any other label.")]
Scale = Annotated[Scales | None, typer.Option(help="Model the features on this scale.")]
ClassProbs = Annotated[Frequencies, typer.Option(help="How likely each class is, before a token is seen.")]
Hyperprior = Annotated[
    str,
    typer.Option(
        metavar="auto|none|N", help="The pull towards a structured prior; none is maximum likelihood."
    ),
]
Noise = Annotated[
    Noises, typer.Option(help="One token covariance for all classes, one for each, or between.")
]

Process = Annotated[
    str | None,
    typer.Option(
        metavar="I/N@HOST:PORT", help="Be process I of N, counted from 0. Process 0 listens at HOST:PORT."
    ),
]

Utt2spk = Annotated[
    str | None, typer.Option(metavar="FILE", help="Kaldi: each utterance's speaker. By default, itself.")
]
Alignments = Annotated[
    list[str] | None,
    typer.Option(metavar="ARK", help="Kaldi: a class for each frame. May be a pattern, or repeated."),
]
Posteriors = Annotated[
    list[str] | None,
    typer.Option(metavar="ARK", help="Kaldi: class posteriors for each frame, in their place."),
]
RunCommands = Annotated[
    bool, typer.Option("--run-commands", help="Kaldi: run the shell commands in specifiers and scp files.")
]
