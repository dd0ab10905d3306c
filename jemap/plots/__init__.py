"""Pictures of a speaker, of a study, of a prior and of an evaluation. Each function returns a matplotlib figure."""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ModuleNotFoundError("plots need matplotlib: pip install 'jemap[plot]'", name="matplotlib")

from jemap.plots.evaluation import curves
from jemap.plots.prior import correlations
from jemap.plots.speaker import adaptation
from jemap.plots.study import change, pair

__all__ = ["adaptation", "change", "correlations", "curves", "pair"]
