"""Kaldi's read specifiers, and the guard on the shell commands that they can hold."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jemap.errors import JemapError
from jemap.io.paths import KALDI_SPECIFIER, expand

_ARCHIVE_IN_SCP = re.compile(rb"^\S+[ \t]+([^|\n\0]+?):(\d{1,18})(?:\[.*)?\s*$", re.MULTILINE)


class Specifier(NamedTuple):
    """`options:target`, as in `ark,s,cs:ali.ark`."""

    options: tuple[str, ...]
    target: str

    def __str__(self) -> str:
        return f"{','.join(self.options)}:{self.target}"

    @property
    def path(self) -> Path | None:
        """The regular file that it names, if it does."""
        return Path(self.target) if "|" not in self.target and os.path.isfile(self.target) else None

    def files(self) -> list[Path]:
        """That file, and the archives that it points into."""
        return [self.path, *self.offsets()] if self.path else []

    def offsets(self) -> dict[Path, list[int]]:
        """If it is an `scp` file: where in each archive its entries start."""
        found = defaultdict(list)
        if self.path and "scp" in self.options:
            for name, offset in _ARCHIVE_IN_SCP.findall(self.path.read_bytes()):
                found[name].append(int(offset))
        return {Path(os.fsdecode(name)): offsets for name, offsets in found.items()}


def specifiers(texts: Sequence[str], run_commands: bool) -> list[Specifier]:
    """Parse specifiers, file names and patterns. Unless `run_commands`, refuse any that would run one."""
    found = list(dict.fromkeys(specifier for text in texts for specifier in _parse(text)))
    if not run_commands:
        for specifier in found:
            _refuse_commands(specifier)
    return found


def _parse(text: str) -> Iterator[Specifier]:
    prefix = KALDI_SPECIFIER.match(text)
    target = text[prefix.end() :] if prefix else text
    targets = [target] if "|" in target or target == "-" else map(str, expand([target]))
    for name in targets:
        options = prefix[1].split(",") if prefix else ["scp" if name.endswith(".scp") else "ark"]
        yield Specifier(tuple(options), name)


def _refuse_commands(specifier: Specifier) -> None:
    advice = "pass --run-commands if you trust it"
    if "|" in specifier.target:
        raise JemapError(f"{specifier.target!r} is a shell command; {advice}")
    if "scp" not in specifier.options:
        return
    if specifier.path is None:
        raise JemapError(f"{specifier} is not a file, so it cannot be checked for shell commands; {advice}")
    with specifier.path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if b"|" in line and b"|" in b"".join(line.split(maxsplit=1)[1:]):
                raise JemapError(f"{specifier.target}, line {number} is a shell command; {advice}")
