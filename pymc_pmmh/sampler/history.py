"""A warm-up's draws so far, and what they say about when it can end."""

import numpy as np

from pymc_pmmh.sampler.mixture import effective_sizes
from pymc_pmmh.sampler.proposals import Proposal

CURVED = 0.25
"""The gain of a bend from which a ridge can hide mass round its corner."""
THIN = 8
"""The ratio of length to width, in units of each coordinate's spread, that makes a ridge."""


class History:
    def __init__(self, proposals: tuple[Proposal, ...]) -> None:
        self.positions: list[np.ndarray] = []
        self.fits = {0: proposals}
        """The proposals after each window, by the number of sweeps until then."""
        self.level = -np.inf
        """The mean log posterior in the last window."""
        self._acceptance = 1.0

    def __len__(self) -> int:
        return sum(map(len, self.positions))

    def add(self, positions: np.ndarray, levels: np.ndarray, accepted: int) -> None:
        self.positions.append(positions)
        self.level, self._acceptance = float(levels.mean()), (accepted + 1) / len(positions)

    def latest(self, share: float) -> np.ndarray:
        return np.vstack(self.positions)[int((1 - share) * len(self)) :]

    def moves_per_sample(self) -> float:
        draws = self.latest(0.5)
        return max([1 / self._acceptance, *(len(draws) / effective_sizes(draws))])

    def is_hard(self) -> bool:
        proposals = self.fits[len(self)]
        size = max(proposal.fit.size for proposal in proposals)
        curved = any(p.bend is not None and p.bend.gain > CURVED for p in proposals)
        return curved or self.moves_per_sample() > 2 * (size + 2)

    def may_bend(self) -> bool:
        """Whether the draws lie on a ridge. A chain on a straight stretch can seem to mix well."""
        if any(p.bend is not None for proposals in self.fits.values() for p in proposals):
            return True
        roots = [p.fit.roots[0] for p in self.fits[len(self)] if p.fit.size]
        return any(np.linalg.cond(r / np.linalg.norm(r, axis=1)[:, None]) > THIN for r in roots)

    def has_spread(self) -> bool:
        """Whether the later half widened the fit in some direction, so that there may be more."""
        halfway = max(sweeps for sweeps in self.fits if sweeps <= len(self) / 2)
        most = 1.2 if self.is_hard() or self.may_bend() else 1.5
        for before, after in zip(self.fits[halfway], self.fits[len(self)], strict=True):
            stretch = before.fit.whiteners[0] @ after.fit.roots[0]
            if stretch.size and np.linalg.norm(stretch, 2) > most + len(stretch) / 50:
                return True
        return False
