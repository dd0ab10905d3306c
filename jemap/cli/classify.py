"""`jemap classify`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from jemap.cli import options
from jemap.cli.console import counted, say, working
from jemap.cli.inputs import Kaldi, load_profiles, open_inputs, rows
from jemap.cli.outputs import check_output, write_rows
from jemap.errors import JemapError


def classify(
    stored: options.Stored,
    inputs: options.Inputs,
    output: options.Output = None,
    costs: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.csv", help="Costs, with a row for each decision and a column for each true class."
        ),
    ] = None,
    reject: Annotated[
        float | None, typer.Option(metavar="COST", help="The cost of 'undecidable', where an error costs 1.")
    ] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column p_CLASS for each class.")
    ] = False,
    keep: Annotated[
        str | None, typer.Option(metavar="COL,...", help="Copy these columns of the input.")
    ] = None,
    unlabelled: Annotated[bool, typer.Option("--unlabelled", help="Ignore any labels.")] = False,
    speaker: options.Speaker = None,
    label: options.Label = None,
    session: options.Session = None,
    time: options.Time = None,
    token: options.Token = None,
    features: options.Features = None,
    classes: options.Classes = None,
    sheet: options.Sheet = None,
    utt2spk: options.Utt2spk = None,
    alignments: options.Alignments = None,
    run_commands: options.RunCommands = False,
) -> None:
    """Classify tokens, each by its speaker's profile.

    Writes a row for each row read, in order. Where a token has a label, `surprise` is the chance that a
    token of its speaker and class lies farther out, so small values mark outliers.
    """
    from jemap.cli.verdicts import VerdictTable
    from jemap.io.cost_table import read_costs
    from jemap.io.outputs import RESULTS

    if costs and reject is not None:
        raise JemapError("give --costs or --reject, not both; a table of costs can have a row 'undecidable'")
    profiles = load_profiles(stored)
    source = open_inputs(
        inputs,
        speaker=speaker,
        label=label,
        session=session,
        time=time,
        token=token,
        features=features,
        classes=classes,
        sheet=sheet,
        keep=keep,
        profiles=profiles,
        labels="ignored" if unlabelled else "optional",
        kaldi=Kaldi(utt2spk, alignments, None, run_commands),
        name_frames=True,
    )
    check_output(output, [stored, *source.paths, *filter(None, [costs])], RESULTS)

    with closing(VerdictTable(profiles.model.labels)) as table:
        verdicts = profiles.classify(
            table.note(rows(source)), costs and read_costs(costs), reject, probabilities
        )
        with working("Classifying"):
            results = table.join(verdicts)
        write_rows(results, output)
    if table.unknown and len(profiles):
        say(f"{counted(table.unknown, 'token')} had a speaker with no profile, and got the unadapted model.")
