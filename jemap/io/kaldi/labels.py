"""Alignments and posteriors: finding an utterance's, and decoding a batch of them."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

from jemap.errors import JemapError
from jemap.io.kaldi.entries import ALIGNMENTS, CELL, Kind, entries
from jemap.io.kaldi.specifiers import Specifier
from jemap.tables.arrow import from_numpy, to_numpy
from jemap.tables.tokens import Soft, Tokens


class FrameLabels:
    """Labels by utterance, from archives that are read once.

    Labels read on the way to those wanted wait in memory. So few do if the archives are in the
    features' order with none missing, or are marked as sorted (`ark,s:`).
    """

    def __init__(self, specifiers: Sequence[Specifier], kind: Kind) -> None:
        self._kind, self._where = kind, ", ".join(specifier.target for specifier in specifiers)
        self._entries = chain.from_iterable(_checked(specifier, kind) for specifier in specifiers)
        self._sorted = len(specifiers) == 1 and "s" in specifiers[0].options
        self._waiting: dict[bytes, bytes] = {}
        self._latest = b""

    def take(self, utterance: bytes, frames: int) -> bytes | None:
        """The cells of the utterance's labels, without their count, or None if it has none."""
        cells = self._waiting.pop(utterance, None) or self._read_on(utterance)
        if cells is None:
            return None
        if (length := int.from_bytes(cells[1:CELL], "little")) != frames:
            raise JemapError(
                f"utterance {utterance.decode(errors='replace')!r} has {frames} frames of features, "
                f"but {length} of {self._kind.noun} in {self._where}"
            )
        return cells[CELL:]

    def _read_on(self, utterance: bytes) -> bytes | None:
        while not (self._sorted and self._latest > utterance) and (entry := next(self._entries, None)):
            self._latest, cells = entry
            if self._latest == utterance:
                return cells
            if self._waiting.setdefault(self._latest, cells) is not cells:
                raise JemapError(
                    f"{self._where} has utterance {self._latest.decode(errors='replace')!r} twice"
                )
        return None

    def finish(self) -> None:
        """Labels that were taken to be missing may yet lie out of order, in the part that has not been read."""
        deque(self._entries if self._sorted else (), maxlen=0)

    def decode(
        self, taken: list[bytes], frames: int
    ) -> tuple[pa.Array | Soft, Float[np.ndarray, " N"] | None]:
        """The labels of a batch of frames, and their weights if that is all that posteriors add."""
        words = np.frombuffer(b"".join(taken), [("size", "u1"), ("number", "<i4")])["number"].copy()
        if self._kind is ALIGNMENTS:
            if len(words) == frames:
                return from_numpy(words), None
        elif len(words) == 3 * frames and (words[::3] == 1).all():
            weights = words[2::3].view(np.float32)
            return from_numpy(words[1::3].copy()), None if (weights == 1).all() else weights.astype(float)
        elif len(starts := _frame_starts(words)) == frames + 1 and starts[-1] == len(words):
            return _soft(words, starts), None
        raise JemapError(f"cannot read {self._kind.noun} from {self._where}: truncated, or of another type")


def _checked(specifier: Specifier, kind: Kind) -> Iterator[tuple[bytes, bytes]]:
    """Hold an archive to the promise that its keys are sorted."""
    previous, promised = b"", "s" in specifier.options
    for key, cells in entries(specifier, kind):
        if promised and key <= previous:
            raise JemapError(
                f"{specifier} is marked as sorted, but {key.decode(errors='replace')!r} comes after "
                f"{previous.decode(errors='replace')!r}: leave out the s"
            )
        previous = key
        yield key, cells


def _frame_starts(words: Int[np.ndarray, " W"]) -> Int[np.ndarray, " N"]:
    """A frame is a count and that many pairs. The last start given is where the last frame ends."""
    counts, end, position, starts = words.data, len(words), 0, [0]
    while position < end and (pairs := counts[position]) >= 0:
        starts.append(position := position + 1 + 2 * pairs)
    return np.array(starts)


def _soft(words: Int[np.ndarray, " W"], starts: Int[np.ndarray, " N"]) -> Soft:
    from scipy.sparse import csr_array

    ids, weights = np.delete(words, starts[:-1]).reshape(-1, 2).T
    encoded = from_numpy(ids.copy()).dictionary_encode()
    offsets = (starts - np.arange(len(starts))) // 2
    shape = len(starts) - 1, len(encoded.dictionary)
    columns = to_numpy(encoded.indices).copy()
    probabilities = csr_array((weights.view(np.float32).astype(float), columns, offsets), shape=shape)
    return Soft(probabilities, encoded.dictionary.to_pylist())


def likeliest(tokens: Tokens) -> Tokens:
    """Give each frame its likeliest class, as fitting needs. Frames of no weight are left out."""
    x, labels, speakers, weights, *_ = tokens
    if isinstance(labels, Soft):
        weights = labels.probabilities.sum(axis=1)
        if not labels.classes:
            return Tokens(x[:0], speakers[:0], speakers[:0])
        labels = from_numpy(np.array(labels.classes)[labels.probabilities.argmax(axis=1)])
    if labels is None or weights is None:
        return tokens
    heard = from_numpy(weights > 0)
    return Tokens(x[weights > 0], labels.filter(heard), speakers.filter(heard))
