"""Ways to a speaker's posterior, behind one interface: `init` once, and then `solve` under `vmap`."""

from jemap.solvers.base import Solution, Solver
from jemap.solvers.cg import CG
from jemap.solvers.cholesky import Cholesky
from jemap.solvers.low_rank import LowRank
from jemap.solvers.qr import QR
from jemap.solvers.rank_update import RankUpdate

__all__ = ["CG", "QR", "Cholesky", "LowRank", "RankUpdate", "Solution", "Solver"]
