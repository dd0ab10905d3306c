"""Kaldi archives: features with a class, or class posteriors, for each frame; and adapted means."""

from jemap.io.kaldi.source import Archives
from jemap.io.kaldi.writing import Destination, write_matrices

__all__ = ["Archives", "Destination", "write_matrices"]
