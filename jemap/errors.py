"""The error that jemap raises for anything its user can put right."""

import csv
import io
import shlex
from collections.abc import Mapping, Sequence


class JemapError(ValueError):
    """Bad input, a damaged file or a limit passed. The message names the cause."""


class JemapWarning(UserWarning):
    """Input that was given a sensible meaning, of which its user should know."""


class Doubt(JemapError):
    """What only the user can settle, with the options that most likely do."""

    def __init__(self, path: object, doubts: Sequence[str], options: Mapping[str, Sequence[str]]) -> None:
        self.question = f"{path}: {'; '.join(doubts)}"
        self.options = [word for name, values in options.items() for word in (name, _as_list(name, values))]
        super().__init__(f"{self.question}. Try {shlex.join(self.options)}")


def _as_list(option: str, names: Sequence[str]) -> str:
    csv.writer(line := io.StringIO(), lineterminator="").writerow(names)
    return line.getvalue() if option in ("--speaker", "--features") else names[0]
