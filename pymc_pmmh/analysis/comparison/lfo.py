"""Leave-future-out predictive scores.

The score of the data in a window is a ratio of evidences: of the data to its end, and of the data
before it. A filter that does not look ahead estimates the likelihood of every prefix in one run, so
one pool of importance samples serves them all. Where its weights fail, the pool is added to.
The windows are scored from the last to the first, so a batch runs only as far as is still needed.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr
from arviz_stats.utils import ELPDDataLFO
from scipy.special import logsumexp

from pymc_pmmh.analysis.comparison.importance import (
    GOOD_K,
    pareto_k,
    posterior_density,
)
from pymc_pmmh.analysis.comparison.prefixes import Prefixes, Stage
from pymc_pmmh.analysis.fits.fit import Fit, with_progress
from pymc_pmmh.analysis.placement import times_of_exact_rows
from pymc_pmmh.estimators.likelihood import check_count
from pymc_pmmh.warmup.importance import Pool, effective_size, weighted_density

MAX_REFITS = 24
"""In one stage."""
FEWEST_DRAWS, MOST_DRAWS, BUDGET = 300, 1500, 3e8
"""Between these, a batch for every stage takes about this many nanoseconds."""
ENOUGH = 0.3
"""The effective sample size that each prefix needs, as a share of one batch."""


class FutureScores(ELPDDataLFO):
    """ArviZ's result, with a header that claims no exact refits: only the density is refitted."""

    def _header(self) -> str:
        return (
            f"Computed from {self.n_data_points} forecast origins with {self.forecast_horizon}-"
            f"step-ahead predictions.\nMinimum training observations: {self.min_observations}.\n"
            f"Importance samples: {self.n_samples}. Refits of their density: {self.n_refits}."
        )


class Prefix(NamedTuple):
    """What a pool knows of one prefix. `size` is the effective sample size of its weights."""

    log_evidence: float
    size: float
    pareto_k: float


class _Known:
    """What a pool knows of the prefixes from `first` times long, which are its columns."""

    def __init__(self, pool: Pool, first: int) -> None:
        self.first, self._log_weights = first, pool.log_weights
        self._known: dict[int, Prefix] = {}

    def log_weights(self, length: int) -> np.ndarray:
        return self._log_weights[:, length - self.first]

    def __getitem__(self, length: int) -> Prefix:
        if length not in self._known:
            own = self.log_weights(length)
            self._known[length] = Prefix(logsumexp(own), float(effective_size(own)), pareto_k(own))
        return self._known[length]

    def aim(self, last: int, enough: float) -> int:
        """As far back as the pool can still see, so that one batch mends many prefixes."""
        for length in np.unique(np.linspace(self.first, last, 20).astype(int)).tolist():
            if self[length].size >= enough / 5 and not _is_good(self[length], enough):
                return length
        return last


def _is_good(prefix: Prefix, enough: float) -> bool:
    return prefix.size >= enough and prefix.pareto_k <= GOOD_K


def lfo(
    idata: xr.DataTree, min_observations: int, horizon: int = 1, *, draws: int | None = None,
    model: pm.Model | None = None, latent: Any = None, guide: Any = "auto", random_seed: Any = None,
    progressbar: bool = True,
) -> ELPDDataLFO:  # fmt: skip
    """Score each `horizon` times of data by their joint predictive density given all earlier data.

    The first window follows `min_observations` times, and one with no data is left out. A panel's
    series are scored together.

    `draws` is the size of each batch of importance samples: by default 1,500, or as few as 300 if
    the filters are slow. `model`, `latent` and `guide` are those that `PMMH` had. The result goes
    to `az.compare`. No chain is run again: its `refits` are the lengths of the prefixes at which a
    further batch was aimed.
    """
    fit = Fit(idata, model, latent, guide)
    fit.check_same_model()
    rng = np.random.default_rng(random_seed)
    processes = fit.likelihood.processes
    lengths = {process.timeline.length for process in processes}
    if len(lengths) != 1:
        raise ValueError(
            "`lfo` needs a latent process, or several with the same number of times. For "
            "independent effects use `compute_group_log_likelihood`."
        )
    [length] = lengths
    first = check_count(min_observations, "min_observations")
    horizon = check_count(horizon, "horizon")
    draws = None if draws is None else check_count(draws, "draws")
    if (needed := first + horizon) > length:
        raise ValueError(
            f"`min_observations` + `horizon` is {needed}, but the series has {length} times."
        )

    times, counts = _place_data(fit, length)
    so_far = counts.cumsum()[first - 1 :]
    # An empty window would score zero, and its distance from the rest would count towards `se`.
    if not len(windows := np.flatnonzero(so_far[horizon:] > so_far[:-horizon])):
        raise ValueError(
            f"There are no data after the first {first} times. Lower `min_observations`."
        )

    prefixes = Prefixes(fit, times, length, rng)
    stages = list(prefixes.stages(first, horizon))
    draws = draws or int(np.clip(BUDGET / sum(s.cost for s in stages), FEWEST_DRAWS, MOST_DRAWS))
    found, refits = _score(prefixes, stages, horizon, draws, progressbar)
    scores, ks, is_poor = np.array([found[first + window] for window in windows.tolist()]).T
    in_sample = np.concatenate([_in_sample(prefixes, own, horizon, draws // 8) for own in stages])
    if is_poor.any():
        warnings.warn(
            f"The importance weights stay poor for {is_poor.sum():.0f} of the windows, so their "
            "scores are unreliable. Raise `min_observations` or `draws`.",
            stacklevel=2,
        )
    dim = processes[0].time_dim
    coords = {dim: list(fit.labels(dim, length)[first + windows])}
    return FutureScores(
        elpd=float(scores.sum()),
        se=float(np.sqrt(len(scores)) * scores.std()),
        p=float((in_sample[windows] - scores).sum()),
        n_samples=draws * (1 + len(refits)),
        n_data_points=len(scores),
        scale="log",
        warning=bool(is_poor.any()),
        good_k=GOOD_K,
        elpd_i=xr.DataArray(scores, coords, dim),
        pareto_k=xr.DataArray(ks, coords, dim),
        forecast_horizon=horizon,
        min_observations=first,
        refits=np.array(refits, int),
        n_refits=len(refits),
    )


def _place_data(fit: Fit, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The time of each exact row, and the number of rows of any kind at each time."""
    times = times_of_exact_rows(fit.likelihood)
    filtered = (rows.time for process in fit.likelihood.processes for rows in process.rows)
    return times, np.bincount(np.concatenate([times, *filtered]), minlength=length)


def _score(
    prefixes: Prefixes, stages: list[Stage], horizon: int, draws: int, progressbar: bool
) -> tuple[dict[int, tuple[float, float, bool]], list[int]]:
    """By the length of the prefix before it: each window's score, its k, and whether it is poor.

    The second result has the prefixes at which a further batch was aimed.
    """
    rng, enough, scores = prefixes.rng, ENOUGH * draws, {}
    density = posterior_density(prefixes.fit, rng)
    refits: list[int] = []
    for first, last, tuning, _ in reversed(stages):
        pool = None
        while last - horizon >= first:
            # A shorter prefix may know nothing of a parameter, such as the effect of a later law.
            wide = density.widened(1.0)
            batch = wide.draws(draws, rng)
            runs = with_progress(batch, f"Leave-future-out, batch {len(refits) + 1}", progressbar)
            rows = [prefixes.log_joint(position, tuning, first, last) for position in runs]
            new = Pool.of(wide, batch, np.array(rows))
            pool = new if pool is None else pool.with_columns(len(rows[0])).joined(new)
            known = _Known(pool, first)
            while last - horizon >= first:
                before, after = known[last - horizon], known[last]
                is_poor = not (_is_good(before, enough) and _is_good(after, enough))
                if is_poor and len(pool.batches) <= MAX_REFITS:
                    break
                k = max(before.pareto_k, after.pareto_k)
                scores[last - horizon] = after.log_evidence - before.log_evidence, k, is_poor
                last -= 1
            if last - horizon >= stages[0].first:
                refits.append(known.aim(max(last - horizon, first), enough))
                density = weighted_density(pool.positions, known.log_weights(refits[-1]), rng)
    return scores, refits


def _in_sample(prefixes: Prefixes, stage: Stage, horizon: int, draws: int) -> np.ndarray:
    """The score of each window of a stage, under the posterior given all the data."""
    positions = prefixes.fit.positions[prefixes.fit.spread(max(draws, 2))]
    runs = np.array([prefixes.log_joint(own, stage.tuning, *stage[:2]) for own in positions])
    lives = np.isfinite(runs[:, :-horizon])
    windows = runs[:, horizon:] - np.where(lives, runs[:, :-horizon], 0)
    return logsumexp(windows, axis=0) - np.log(np.maximum(lives.sum(axis=0), 1))
