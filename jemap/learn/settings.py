"""All that can be chosen of a fit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from jemap.errors import JemapError


@dataclass(frozen=True)
class Settings:
    """The first four are `jemap.fit`'s options. The others say at what size a fit changes its method."""

    hyperprior: float | str | None = "auto"
    noise: str = "auto"
    structure: str = "full"
    progress: Callable[[str], None] | None = field(default=None, repr=False)

    calibrated: bool = True  # whether a default fit learns its token model
    tracks: bool = False  # whether to keep features that follow from the others, as smoothed time points may
    max_dense: int = 2048  # CD, above which the prior takes the factor form
    # Flops for a pass over the pilot speakers. Between these two, both forms are fitted and compared.
    dense_is_cheap: float = 1e12
    dense_is_hopeless: float = 5e12
    full_pass_flops: float = 1e11  # beyond this for one pass,
    pilot_speakers: int = 2000  # only this many speakers get full passes, and the rest come in mini-batches
    ranks: tuple[int, ...] = (4, 8, 16, 32, 64, 128)  # that a factor prior may have

    def __post_init__(self) -> None:
        strength = self.hyperprior
        is_number = (
            isinstance(strength, Real) and not isinstance(strength, bool) and 0 <= float(strength) < np.inf
        )
        if not (strength is None or is_number or strength == "auto"):
            raise JemapError(f'hyperprior must be "auto", None or a number of speakers, not {strength!r}')
        choices = {"noise": ("auto", "tied", "class"), "structure": ("full", "map", "shift", "eigenvoices")}
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                raise JemapError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")

    @property
    def plain(self) -> bool:
        """Whether this is plain maximum likelihood."""
        return not self.hyperprior

    def begin(self, stage: str) -> None:
        if self.progress:
            self.progress(stage)
