"""Frames of Kaldi features as tokens."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from jemap.errors import JemapError
from jemap.io.kaldi.entries import ALIGNMENTS, FEATURES, POSTERIORS, SPEAKERS, entries
from jemap.io.kaldi.labels import FrameLabels, likeliest
from jemap.io.kaldi.specifiers import Specifier, specifiers
from jemap.io.source import Excerpt, Source, all_usable, first_bad_value
from jemap.tables.arrow import from_list, from_numpy, to_numpy
from jemap.tables.tokens import Columns, Tokens

BATCH_VALUES = 1 << 22
KNOWN_BY = 256


class Archives(Source):
    """Tokens from `ark` and `scp` files. Without `utt2spk`, each utterance is a speaker.

    Utterances that lack labels, when there are archives of labels, are left out and counted. `hard` turns
    posteriors into their likeliest class, and `name_frames` puts utterances and frames in `Excerpt.names`.
    """

    def __init__(
        self,
        features: Sequence[str],
        *,
        utt2spk: str | Path | None = None,
        alignments: Sequence[str] = (),
        posteriors: Sequence[str] = (),
        run_commands: bool = False,
        scale: str | None = None,
        hard: bool = False,
        name_frames: bool = False,
    ) -> None:
        if alignments and posteriors:
            raise JemapError("give --alignments or --posteriors, not both")
        self._features = specifiers(features, run_commands)
        self._labels = specifiers(alignments or posteriors, run_commands)
        self._kind = POSTERIORS if posteriors else ALIGNMENTS
        owners = specifiers([str(utt2spk)] if utt2spk else [], run_commands)
        self._utt2spk, self._speakers = utt2spk, read_utt2spk(owners) if utt2spk else None
        self._scale, self._hard, self._name_frames = scale, hard, name_frames
        self.paths = [path for each in self._features + self._labels + owners for path in each.files()]
        self.columns, self.left_out = Columns(), Counter()

    def describe(self) -> str:
        files = self._features[0].target if len(self._features) == 1 else f"{len(self._features):,} archives"
        speakers, labels = self._utt2spk or "each utterance", self._kind.noun if self._labels else "none"
        return f"Reading {files}. Speaker: {speakers}; label: {labels}"

    def share(self, rank: int, size: int) -> None:
        self._features = self._features[rank::size]

    def _read(self) -> Iterator[Excerpt]:
        labels = FrameLabels(self._labels, self._kind) if self._labels else None
        keys, matrices, taken, size, width = [], [], [], 0, 0
        for index, specifier in enumerate(self._features):
            heard = []  # the utterances that are used, however the archive is reached
            for key, matrix in entries(specifier, FEATURES):
                if not matrix.size:
                    continue
                if matrix.shape[1] != (width := width or matrix.shape[1]):
                    raise JemapError(
                        f"{specifier.target}: utterance {_text(key)!r} has {matrix.shape[1]} features, "
                        f"and those before it {width}"
                    )
                if labels:
                    if (cells := labels.take(key, len(matrix))) is None:
                        self.left_out[f"with no {self._kind.noun}"] += len(matrix)
                        continue
                    taken.append(cells)
                keys.append(key)
                heard.append(hashlib.sha256(key + matrix[len(matrix) // 2].data).digest())
                matrices.append(matrix)
                if (size := size + matrix.size) >= BATCH_VALUES:
                    yield self._batch(keys, matrices, labels, taken, index / len(self._features))
                    keys, matrices, taken, size = [], [], [], 0
            # Archives are cut and joined, so they are known by a sample of utterances that any copy would also give.
            self.digests += [(specifier.target, digest) for digest in heapq.nsmallest(KNOWN_BY, set(heard))]
        if labels and self.left_out:
            labels.finish()
        if keys:
            yield self._batch(keys, matrices, labels, taken, 1.0)

    def _batch(
        self,
        keys: list[bytes],
        matrices: list[np.ndarray],
        labels: FrameLabels | None,
        taken: list[bytes],
        done: float,
    ) -> Excerpt:
        x, lengths = np.concatenate(matrices), np.fromiter(map(len, matrices), np.int64)
        if not all_usable(x, self._scale):
            for key, matrix in zip(keys, matrices, strict=True):
                if bad := first_bad_value(matrix, self._scale, may_be_missing=False):
                    raise JemapError(
                        f"utterance {_text(key)!r}, frame {bad.row}, feature {bad.column}: {bad.cause}"
                    )
        speakers = _repeated(keys if self._speakers is None else self._look_up(keys), lengths)
        classes, weights = labels.decode(taken, len(x)) if labels else (None, None)
        names = {"speaker": speakers}
        if self._name_frames:
            frames = np.arange(len(x)) - np.repeat(lengths.cumsum() - lengths, lengths)
            names |= {"utterance": _repeated(keys, lengths), "frame": from_numpy(frames)}
            names |= {"label": classes} if isinstance(classes, pa.Array) else {}
        tokens = Tokens(x, classes, speakers, weights)
        return Excerpt(likeliest(tokens) if self._hard else tokens, None, names, done)

    def _look_up(self, utterances: list[bytes]) -> list[bytes]:
        try:
            return list(map((self._speakers or {}).__getitem__, utterances))
        except KeyError as error:
            raise JemapError(
                f"{self._utt2spk} has no speaker for utterance {_text(error.args[0])!r}"
            ) from None


def read_utt2spk(sources: Sequence[Specifier]) -> dict[bytes, bytes]:
    """Each utterance's speaker."""
    speakers: dict[bytes, bytes] = {}
    for source in sources:
        plain = "ark" in source.options and source.target != "-" and "|" not in source.target
        lines = (
            map(bytes.split, Path(source.target).read_bytes().splitlines())
            if plain
            else entries(source, SPEAKERS)
        )
        for number, fields in enumerate(lines, 1):
            if len(fields) not in (0, 2):
                raise JemapError(f"{source.target}, line {number}: expected an utterance and its speaker")
            if fields and speakers.setdefault(*fields) != fields[1]:
                raise JemapError(
                    f"{source.target}, line {number}: {_text(fields[0])!r} already has another speaker"
                )
    return speakers


def _text(key: bytes) -> str:
    return key.decode(errors="backslashreplace")


def _repeated(names: list[bytes], times: np.ndarray) -> pa.DictionaryArray:
    encoded = from_list(_text(b" ".join(names)).split(" ")).dictionary_encode()
    indices = np.repeat(to_numpy(encoded.indices), times)
    return pa.DictionaryArray.from_arrays(from_numpy(indices), encoded.dictionary, safe=False)
