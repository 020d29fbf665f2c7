"""Leave-future-out predictive scores."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_stats.utils import ELPDDataLFO
from scipy.special import logsumexp

from pymc_pmmh.analysis.comparison.exact_rows import times_of_exact_rows
from pymc_pmmh.analysis.comparison.importance import GOOD_K
from pymc_pmmh.analysis.comparison.prefixes import Prefixes, Stage
from pymc_pmmh.analysis.comparison.scores import ENOUGH, Scorer
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.fits.same_model import check_same_model
from pymc_pmmh.estimators.likelihood import check_count

FEWEST_DRAWS, MOST_DRAWS, BUDGET = 300, 1500, 3e8
"""Between these, a batch for every stage takes about this many nanoseconds."""


@dataclass(kw_only=True, repr=False)
class FutureScores(ELPDDataLFO):
    """ArviZ's result, with a header that claims no exact refits: only the density is refitted."""

    mcse: float
    """The Monte Carlo standard error of `elpd`. It is no part of `se`."""

    def _header(self) -> str:
        return (
            f"Computed from {self.n_data_points} forecast origins with {self.forecast_horizon}-"
            f"step-ahead predictions.\nMinimum training observations: {self.min_observations}.\n"
            f"Importance samples: {self.n_samples}. Refits of their density: {self.n_refits}.\n"
            f"Monte Carlo error of elpd: {self.mcse:.2f}."
        )


def lfo(
    idata: xr.DataTree, min_observations: int, horizon: int = 1, *, draws: int | None = None,
    model: pm.Model | None = None, latent: Any = None, guide: Any = "auto", random_seed: Any = None,
    progressbar: bool = True,
) -> FutureScores:  # fmt: skip
    """Score each `horizon` times of data by their joint predictive density given all earlier data.

    The first window follows `min_observations` times, and one with no data is left out. A panel's
    series are scored together.

    `draws` is the size of each batch of importance samples: by default 1,500, or as few as 300 if
    the filters are slow. `model`, `latent` and `guide` are those that `PMMH` had. The result goes
    to `az.compare`. No chain is run again: its `refits` are the lengths of the prefixes at which a
    further batch was aimed. Its `mcse` is the Monte Carlo error of `elpd`.
    """
    fit = Fit(idata, model, latent, guide)
    check_same_model(fit)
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
    # The error of `elpd` is that of its two ends, so small batches by default must not spare those.
    at_ends = ENOUGH * (draws or MOST_DRAWS)
    draws = draws or int(np.clip(BUDGET / sum(s.cost for s in stages), FEWEST_DRAWS, MOST_DRAWS))
    scorer, starts = (
        Scorer(prefixes, horizon, draws, at_ends, progressbar),
        (first + windows).tolist(),
    )
    scorer.run(stages)
    scores, mcse = scorer.scores(starts)
    _, ks, is_poor = np.array([scorer.windows[start] for start in starts]).T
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
        n_samples=draws * scorer.batches,
        n_data_points=len(scores),
        scale="log",
        warning=bool(is_poor.any()),
        good_k=GOOD_K,
        elpd_i=xr.DataArray(scores, coords, dim),
        pareto_k=xr.DataArray(ks, coords, dim),
        forecast_horizon=horizon,
        min_observations=first,
        refits=np.array(scorer.refits, int),
        n_refits=len(scorer.refits),
        mcse=mcse,
    )


def _place_data(fit: Fit, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The time of each exact row, and the number of rows of any kind at each time."""
    times = times_of_exact_rows(fit.likelihood)
    filtered = (rows.time for process in fit.likelihood.processes for rows in process.rows)
    return times, np.bincount(np.concatenate([times, *filtered]), minlength=length)


def _in_sample(prefixes: Prefixes, stage: Stage, horizon: int, draws: int) -> np.ndarray:
    """The score of each window of a stage, under the posterior given all the data."""
    positions = prefixes.fit.positions[prefixes.fit.spread(max(draws, 2))]
    runs = np.array([prefixes.log_joint(own, stage) for own in positions])
    lives = np.isfinite(runs[:, :-horizon])
    windows = runs[:, horizon:] - np.where(lives, runs[:, :-horizon], 0)
    return logsumexp(windows, axis=0) - np.log(np.maximum(lives.sum(axis=0), 1))
