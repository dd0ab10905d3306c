"""`jemap evaluate`."""

from typing import Annotated

import typer

from jemap.cli import options
from jemap.cli.console import working
from jemap.cli.inputs import Kaldi, gather, open_inputs
from jemap.cli.outputs import check_output


def evaluate(
    inputs: options.Inputs,
    output: options.Output = None,
    json: Annotated[
        bool, typer.Option("--json", help="Give every figure as JSON, for jemap plot too.")
    ] = False,
    methods: Annotated[
        str, typer.Option(metavar="A,B", help="The baselines to compare EMAP with.")
    ] = "map,shift,eigenvoices",
    folds: Annotated[int, typer.Option(metavar="N", help="Hold out the speakers in N groups.")] = 5,
    whole: Annotated[bool, typer.Option("--whole", help="Use all of a large corpus, not a sample.")] = False,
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
    config: options.Config = None,
) -> None:
    """Measure on held-out speakers what adaptation gains."""
    from jemap.io.outputs import EVALUATION, writing

    fitting = options.fit_options(scale, class_probs, hyperprior, noise)
    kaldi = Kaldi(utt2spk, alignments, posteriors, run_commands)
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
    check_output(output, source.paths, EVALUATION)
    x, labels, speakers, _, sessions, words, given = gather(source)
    measured = dict(zip(source.columns.features, x.T, strict=True)) if source.columns.features else x

    from jemap import evaluation

    with working("Evaluating") as step:
        compared = options.split_names(methods)
        result = evaluation.evaluate(
            measured,
            labels,
            speakers,
            sessions=sessions,
            words=words,
            covariates=given,
            methods=compared,
            folds=folds,
            whole=whole,
            progress=step,
            **fitting,
        )
    text = result.to_json() if json or (output and output.suffix == ".json") else str(result)
    if output is None:
        print(text)
    else:
        with writing(output, EVALUATION) as file:
            file.write(f"{text}\n".encode())
