"""`jemap merge`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from jemap.cli.console import counted, say, working
from jemap.cli.inputs import load_profiles
from jemap.cli.outputs import check_output, is_same_store, save_profiles
from jemap.errors import JemapError


def merge(
    stored: Annotated[
        list[Path], typer.Argument(metavar="FILE.jemap", help="Profiles or stores, and at most one model.")
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="PROFILES.jemap",
            help="Store the sum here; it may be an input. NAME.db is a store.",
        ),
    ],
) -> None:
    """Sum profiles, move them to a refitted model, or convert between a file and a store.

    A speaker in several files gets all their evidence. The result has the model among the files if
    there is one, and otherwise the first file's. A store that is both an input and the output is changed in place,
    and may be in use.
    """
    from jemap.cli.repeats import hold_itself, require_apart
    from jemap.io.atomic import locked
    from jemap.io.database import describe
    from jemap.io.outputs import PROFILES
    from jemap.io.sqlite import is_database
    from jemap.serving import Store

    check_output(output, [], PROFILES)
    if len({path.resolve() for path in stored}) < len(stored):
        raise JemapError("a file is named twice, so its tokens would count twice")
    with locked(output), working("Merging") as step:
        models = [path for path in stored if describe(path).speakers is None]
        parts = [path for path in stored if path not in models]
        if len(models) > 1:
            raise JemapError(f"{models[0]} and {models[1]} are both models; profiles can move to only one")
        if not parts:
            raise JemapError(f"{models[0]} is a model; name the profiles to move to it too")
        if len(stored) == 1 and is_database(stored[0]):  # a copy, which need not fit in memory
            Store(stored[0]).save(output)
            say(f"Copied {stored[0]} to {output}.")
            return
        own = next((path for path in parts if is_same_store(path, output)), None)
        first, *others = [own, *(path for path in parts if path != own)] if own else models + parts
        total = load_profiles(first, in_memory=not own)
        with total.transaction() if isinstance(total, Store) else nullcontext():
            if not own:
                hold_itself(total)
            elif models:
                total.set_model(load_profiles(models[0]).model)
            for index, path in enumerate(others):
                step(f"Adding {path}", index / len(others))
                require_apart(total, part := load_profiles(path, in_memory=True), path)
                try:
                    total.merge(part.with_model(total.model) if models else part)
                except JemapError as error:
                    raise JemapError(f"{path} does not go with {first}: {error}") from error
        if own:
            say(f"Changed {output}, which holds {counted(len(total), 'speaker')}.")
        else:
            save_profiles(total, output)
