"""Adapt a classifier to each of many speakers from a few tokens, by Extended MAP."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jemap.arrays import accumulate as accumulate
    from jemap.arrays import adapt as adapt
    from jemap.arrays import log_density as log_density
    from jemap.arrays import log_evidence as log_evidence
    from jemap.core.posterior import Posterior as Posterior
    from jemap.core.prior import Prior as Prior
    from jemap.core.stats import Stats as Stats
    from jemap.costs import decide as decide
    from jemap.distributed import alone as alone
    from jemap.errors import JemapError as JemapError
    from jemap.evaluation import evaluate as evaluate
    from jemap.identifier import Identifier as Identifier
    from jemap.live import Live as Live
    from jemap.model import Model as Model
    from jemap.model import load as load
    from jemap.profiles import Profiles as Profiles
    from jemap.serving import Store as Store
    from jemap.serving import open as open
    from jemap.tables.tokens import Columns as Columns
    from jemap.tables.tokens import Tokens as Tokens
    from jemap.training import fit as fit

__version__ = "0.2.0.dev0"

# Names load on first use, so that `jemap --help` does not wait for JAX.
_HOMES = {
    "Columns": "tables.tokens",
    "Identifier": "identifier",
    "JemapError": "errors",
    "Live": "live",
    "Model": "model",
    "Posterior": "core.posterior",
    "Prior": "core.prior",
    "Profiles": "profiles",
    "Stats": "core.stats",
    "Store": "serving",
    "Tokens": "tables.tokens",
    "accumulate": "arrays",
    "adapt": "arrays",
    "alone": "distributed",
    "decide": "costs",
    "evaluate": "evaluation",
    "fit": "training",
    "load": "model",
    "log_density": "arrays",
    "log_evidence": "arrays",
    "open": "serving",
}
_SUBMODULES = ("plots", "sklearn", "solvers", "training")
__all__ = [name for name in _HOMES if name != "open"]  # `import *` must not hide the built-in


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"jemap.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"jemap.{name}")
    raise AttributeError(f"module 'jemap' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_SUBMODULES, "__version__"]
