"""`jemap info`."""

from typing import Annotated, Any

import typer

from jemap.cli import options


def info(
    stored: options.Stored,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with no list cut short.")] = False,
) -> None:
    """Describe a model, profiles or a store."""
    import json

    from jemap.io.database import describe
    from jemap.model import Model

    record, speakers, tokens, version = describe(stored, tokens=True)
    model = Model(*record)
    tails = model.token_model
    loadings, report = model.prior.loadings, model.report._asdict() if model.report else {}
    facts = {
        "holds": "model" if speakers is None else "profiles",
        **({} if speakers is None else {"speakers": speakers, "tokens": tokens}),
        "classes": model.classes.tolist(),
        "features": list(model.features),
        "coordinates": list(model.coordinates) if model.coordinates != model.features else None,
        "scale": model.scale or "linear",
        "speaker_columns": list(model.columns.speaker) or None,
        "label_column": model.columns.label,
        "session_column": model.columns.session,
        "carry_over": model.carry_over,
        "word_column": model.columns.word,
        "word_share": model.word_share,
        "covariates": list(model.columns.covariates) or None,
        "time_column": model.columns.time or None,
        "prior": "dense" if loadings is None else f"factor, rank {loadings.shape[2]}",
        "scoring": model.scoring,
        "token_model": "Gaussian" if tails is None else f"Student t, {tails.freedom:g} degrees of freedom",
        **{f"fit_{name}": value for name, value in report.items()},
        "format_version": version,
    }
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        if value not in (None, ()):
            print(f"{name.replace('_', ' '):<17}{_shown(value)}")


def _shown(value: Any) -> str:
    from jemap.io.columns import listing

    if isinstance(value, list):
        return f"{listing(map(str, value), 30)} ({len(value):,})" if len(value) > 1 else str(value[0])
    if isinstance(value, tuple):
        return "; ".join(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else f"{round(value, 2):,}".removesuffix(".0")
