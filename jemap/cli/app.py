"""The commands, put together, and the one place where failures become messages."""

import functools
import os
import shlex
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import typer
import typer.core

from jemap import __version__
from jemap.cli.adapt import adapt
from jemap.cli.classify import classify
from jemap.cli.console import say
from jemap.cli.demo import demo
from jemap.cli.environment import set_up_jax
from jemap.cli.evaluate import evaluate
from jemap.cli.export import export
from jemap.cli.fit import fit
from jemap.cli.info import info
from jemap.cli.merge import merge
from jemap.cli.plot import plot
from jemap.cli.study import compare, effects
from jemap.errors import Doubt, JemapError, JemapWarning

COMMANDS: list[Callable[..., None]] = [
    demo,
    fit,
    adapt,
    classify,
    export,
    effects,
    compare,
    evaluate,
    info,
    plot,
    merge,
]
INTERRUPTED, PIPE_CLOSED, TERMINATED = 130, 141, 143  # what a shell reports for these signals

_words: list[str] = []  # as the command was given


class _Commands(typer.core.TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _words[:] = args
        return super().parse_args(ctx, args)


# Plain help, since importing rich for it would take longer than all the rest.
app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jemap {__version__}")
        raise typer.Exit


@app.callback()
def _jemap(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Adapt a classifier to each of many speakers from a few tokens, by Extended MAP.

    Fit a model to a corpus, adapt it to speakers, then classify their tokens or export their means.
    """


def _fail(message: str, status: int = 1) -> NoReturn:
    say(f"jemap: {message}")
    raise typer.Exit(status)


def _abandon_standard_output() -> None:
    """Stop Python from failing once more when it flushes at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _noting_warnings() -> Iterator[None]:
    def show(message: Warning | str, category: type[Warning], *rest: Any) -> None:
        return say(f"Note: {message}") if category is JemapWarning else usual(message, category, *rest)

    with warnings.catch_warnings():
        usual, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]
        yield


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            with _noting_warnings():
                command(**options)
            sys.stdout.flush()
        except Doubt as doubt:
            _fail(
                f"{doubt.question}. If this is right, run:\n  {shlex.join(['jemap', *_words, *doubt.options])}"
            )
        except JemapError as error:
            _fail(str(error))
        except KeyboardInterrupt:
            _fail("interrupted", INTERRUPTED)
        except MemoryError:
            _fail("out of memory. Use fewer features or classes, or give fewer files to each run and merge")
        except BrokenPipeError:
            _abandon_standard_output()
            raise typer.Exit(PIPE_CLOSED) from None
        except OSError as error:
            _abandon_standard_output()
            _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error))

    return run


for _command in COMMANDS:
    app.command()(_guarded(_command))


def main() -> None:
    """Run the command line."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))  # unwinding removes half-written files
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    set_up_jax()
    try:
        app(prog_name="jemap")
    except SystemExit as ending:
        if ending.code in (INTERRUPTED, TERMINATED):
            os._exit(ending.code)  # an ordinary exit would wait for threads that are reading or computing
        raise
