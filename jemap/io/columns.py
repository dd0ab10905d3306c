"""A table's column names: finding one by name, and those that speakers and labels go by."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import groupby

from jemap.errors import JemapError
from jemap.io.paths import ANYWHERE, PLACES
from jemap.tables.features import LABEL_NAMES, SPEAKER_NAMES, key, series


def listing(names: Iterable[str], most: int = 60) -> str:
    """Names for a message, with the middle of a long list left out."""
    shown = [name if name.isprintable() else repr(name) for name in names if name]
    return ", ".join(shown if len(shown) <= most else [*shown[: most - 1], "...", shown[-1]]) or "none"


def in_full(names: Sequence[str]) -> str:
    """Every name, though a series of hundreds is given by its ends."""
    runs = [list(run) for _, run in groupby(names, series)]
    return ", ".join(
        f"{listing(run[:1])} to {listing(run[-1:])} ({len(run):,})" if len(run) > 100 else listing(run, 100)
        for run in runs
    )


class Header:
    """The column names of one file. Methods return names as the file spells them."""

    def __init__(self, where: str, names: Sequence[str]) -> None:
        self.where, self.names = where, list(names)
        self._by_key: dict[str, list[str]] = {}
        for name in names:
            self._by_key.setdefault(key(name), []).append(name)

    def __contains__(self, name: str) -> bool:
        return bool(self._named(name))

    def is_unique(self, name: str) -> bool:
        return len(self._named(name)) == 1

    def find(self, name: str) -> str:
        """The column of this name, in any letter case."""
        found = self._named(name)
        if not found:
            raise JemapError(f"{self.where} has no column {name!r}; its columns are {listing(self.names)}")
        if len(found) > 1:
            raise JemapError(f"{self.where} has {len(found)} columns named {name!r}; rename all but one")
        return found[0]

    def speakers(self, usual: Sequence[str]) -> list[tuple[str, ...]]:
        """The `usual` columns if the file has them, or else each that goes by a speaker's name."""
        if usual and all(name in self for name in usual):
            return [tuple(map(self.find, usual))]
        new_fave = [["group"]] if "speaker_num" in self else []
        return [(name,) for name in self._first_group([*SPEAKER_NAMES, *new_fave])]

    def labels(self, usual: str | None) -> list[str]:
        return [self.find(usual)] if usual and usual in self else self._first_group(LABEL_NAMES)

    def features(self, patterns: Sequence[str], taken: Sequence[str]) -> tuple[str, ...]:
        """The columns that names or patterns such as `mfcc*` pick. A list column gives all its elements."""
        found: list[str] = []
        for pattern in patterns:
            matches = [] if pattern in self else self._matching(pattern)
            found += [name for name in matches if name not in taken] or [self.find(pattern)]
        if clash := [name for name in found if name in taken]:
            raise JemapError(
                f"{self.where}: {clash[0]!r} cannot be both a feature and the speaker or label, or have another role"
            )
        return tuple(dict.fromkeys(found))

    def _named(self, name: str) -> list[str]:
        alike = [name] if name.removesuffix(ANYWHERE) in PLACES else self._by_key.get(key(name), [])
        return [column for column in alike if column == name] or alike

    def _matching(self, pattern: str) -> list[str]:
        wanted = key(pattern)
        return [
            name
            for name in self.names
            if name and (fnmatchcase(key(name), wanted) or key(name).startswith(f"{wanted}["))
        ]

    def _first_group(self, groups: Iterable[Sequence[str]]) -> list[str]:
        found = (
            [self.find(column) for name in group for column in self._by_key.get(name, [])] for group in groups
        )
        return next(filter(None, found), [])
