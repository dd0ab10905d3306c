"""`jemap fit`."""

from pathlib import Path
from typing import Annotated

import typer

from jemap.cli import options
from jemap.cli.console import counted, say, working
from jemap.cli.inputs import Kaldi, open_inputs, own_batches
from jemap.cli.outputs import check_output
from jemap.cli.process import joined


def fit(
    inputs: options.Inputs,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="MODEL.jemap", help="Store the model here.")
    ],
    speaker: options.Speaker = None,
    label: options.Label = None,
    session: options.Session = None,
    word: options.Word = None,
    covariates: options.Covariates = None,
    time: options.Time = None,
    token: options.Token = None,
    features: options.Features = None,
    classes: options.Classes = None,
    sheet: options.Sheet = None,
    scale: options.Scale = None,
    class_probs: options.ClassProbs = options.Frequencies.corpus,
    hyperprior: options.Hyperprior = "auto",
    noise: options.Noise = options.Noises.auto,
    utt2spk: options.Utt2spk = None,
    alignments: options.Alignments = None,
    posteriors: options.Posteriors = None,
    run_commands: options.RunCommands = False,
    process: options.Process = None,
    config: options.Config = None,
) -> None:
    """Learn from a labelled corpus how speakers differ."""
    from jemap.cli.repeats import files_read
    from jemap.io.outputs import MODEL

    fitting = options.fit_options(scale, class_probs, hyperprior, noise)
    kaldi = Kaldi(utt2spk, alignments, posteriors, run_commands)
    with joined(process) as team:
        source = open_inputs(
            inputs,
            speaker=speaker,
            label=label,
            session=session,
            word=word,
            covariates=covariates,
            time=time,
            token=token,
            features=features,
            classes=classes,
            sheet=sheet,
            scale=scale,
            kaldi=kaldi,
        )
        if team.rank == 0:
            check_output(output, source.paths, MODEL)

        from jemap.training import fit_batches

        with working("Fitting") as step:
            model = fit_batches(lambda: own_batches(source, team), source.columns, progress=step, **fitting)
        files_read(source, team)
        if team.rank:
            return
        model.save(output)
    report = model.report
    assert report is not None
    for note in report.notes:
        say(f"Note: {note}")
    for kind, of_speaker in {"speakers": True, "tokens": False}.items():
        every = model.covariates.covariates if model.covariates else ()
        shown = [
            f"{one.name} ({f'{len(one.levels)} levels' if one.levels else 'numeric'})"
            for one in every
            if one.of_speaker == of_speaker
        ]
        if shown:
            say(f"Covariates of {kind}: {', '.join(shown)}.")
    size = f"{counted(len(model.classes), 'class', 'classes')}, {counted(model.width, 'feature')}"
    corpus = f"{counted(report.tokens, 'token')} of {counted(report.speakers, 'speaker')}"
    ending = "converged" if report.converged else "did not converge"
    say(f"Wrote {output}: {size}, from {corpus}. The fit {ending}.")
