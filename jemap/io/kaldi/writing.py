"""Writing matrices as a Kaldi archive, to a file or to a write specifier such as `ark,scp:m.ark,m.scp`."""

import os
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jemap.errors import JemapError
from jemap.io import outputs
from jemap.io.atomic import is_stream
from jemap.io.kaldi.entries import FEATURES, entries
from jemap.io.kaldi.specifiers import Specifier
from jemap.io.paths import KALDI_SPECIFIER

_NOT_IN_A_KEY = re.compile(r"[\x00-\x20\x7f]")


class Destination(NamedTuple):
    archive: Path
    script: Path | None = None  # the scp file that points into it
    text: bool = False

    @classmethod
    def of(cls, name: str) -> "Destination":
        prefix = KALDI_SPECIFIER.match(name)
        options, target = (prefix[1].split(","), name[prefix.end() :]) if prefix else ([name[-3:]], name)
        forms = [option for option in options if option not in ("t", "b", "f", "nf", "p")]
        files = target.split(",", len(forms) - 1)
        if "|" in target:
            raise JemapError(f"-o runs no command: write to ark:- and pipe that, in place of {target!r}")
        if forms not in (["ark"], ["ark", "scp"]) or len(set(files) - {""}) != len(forms):
            raise JemapError(
                f"cannot write {name}: give FILE.ark, ark:FILE, ark,t:FILE or ark,scp:FILE.ark,FILE.scp"
            )
        if files[1:] and is_stream(files[0]):
            raise JemapError(f"cannot write {name}: an scp file can point only into a file")
        return cls(Path(files[0]), Path(files[1]) if files[1:] else None, "t" in options)

    def kinds(self, shape: tuple[int, ...], has: Callable[[list[str]], bool]) -> dict[Path, outputs.Kind]:
        """An archive has no header. It is one of means if it has their shape, for speakers whom the new one `has`."""

        def holds_means(path: Path) -> bool:
            keys = []
            with suppress(JemapError):
                for key, matrix in entries(Specifier(("ark",), os.fspath(path)), FEATURES):
                    if matrix.shape != shape:
                        return False
                    keys.append(key.decode(errors="replace"))
                return bool(keys) and has(keys)
            return False

        def points_into_it(path: Path) -> bool:
            targets = Specifier(("scp",), os.fspath(path)).files()[1:]
            return [os.path.realpath(target) for target in targets] == [os.path.realpath(self.archive)]

        script = {self.script: outputs.Kind("an index of the means", points_into_it)} if self.script else {}
        return script | {self.archive: outputs.Kind("these speakers' means", holds_means)}


def write_matrices(
    chunks: Iterable[tuple[Sequence[str], Float[np.ndarray, "P C D"]]],
    to: Destination,
    kinds: dict[Path, outputs.Kind],
) -> None:
    """Write one float32 matrix for each key.

    This does not use kaldi-native-io, which cannot write to an open file or say that the disk is full.
    """
    with ExitStack() as stack:
        files, position = (
            {path: stack.enter_context(outputs.writing(path, kind)) for path, kind in kinds.items()},
            0,
        )
        for keys, matrices in chunks:
            if _NOT_IN_A_KEY.search("".join(keys)) or "" in keys:
                bad = next(key for key in keys if not key or _NOT_IN_A_KEY.search(key))
                raise JemapError(
                    f"speaker {bad!r} cannot be a key in a Kaldi archive, which allows no spaces"
                )
            header = b"\0BFM " + struct.pack("<bibi", 4, matrices.shape[1], 4, matrices.shape[2])
            for key, matrix in zip(map(str.encode, keys), np.ascontiguousarray(matrices, "<f4"), strict=True):
                if to.script:
                    files[to.script].write(
                        b"%b %b:%d\n" % (key, os.fsencode(to.archive), position + len(key) + 1)
                    )
                position += files[to.archive].write(
                    b"%b %b" % (key, _as_text(matrix) if to.text else header + matrix.data)
                )


def _as_text(matrix: Float[np.ndarray, "C D"]) -> bytes:
    return (" [" + "".join(f"\n  {' '.join(map(str, row))} " for row in matrix) + "]\n").encode()
