"""The evidence of a model, and Bayes factors between models."""

import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy.special import logsumexp, softmax

from pymc_pmmh.analysis.comparison.importance import (
    GOOD_K,
    fresh_tuning,
    pareto_smoothed,
    posterior_density,
)
from pymc_pmmh.analysis.comparison.prior_bounds import bounds_of, log_mass
from pymc_pmmh.analysis.comparison.priors import check_normalised
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.fits.same_model import check_same_model
from pymc_pmmh.analysis.output import with_progress
from pymc_pmmh.estimators.likelihood import check_count
from pymc_pmmh.process.values import Values
from pymc_pmmh.warmup.importance import standard_error

FIRST_DRAWS, MOST_DRAWS = 1000, 20_000
TARGET_SE = 0.02


@dataclass(frozen=True)
class Evidence:
    """An estimate of a model's marginal likelihood, from `draws` importance samples."""

    log_evidence: float
    se: float
    """The Monte Carlo standard error of `log_evidence`."""
    pareto_k: float
    """The tail shape of the weights. Above 0.7, trust neither the estimate nor its error."""
    draws: int
    observations: int = field(repr=False)
    """A checksum of the observed values, by which `compare_evidence` tells other data."""


def evidence(
    idata: xr.DataTree, *, draws: int | None = None, model: pm.Model | None = None,
    latent: Any = None, guide: Any = "auto", estimator: Callable[..., Any] | None = None,
    random_seed: Any = None, progressbar: bool = True,
) -> Evidence:  # fmt: skip
    """Estimate the evidence, ∫ L(θ) p₀(dθ), by importance sampling from a fit to the posterior.

    By default it takes from 1,000 to 20,000 `draws`, aiming at a standard error of 0.02. `model`,
    `latent`, `guide` and `estimator` are those that `PMMH` had. A prior that a Potential or a
    transform only bounds or orders is normalised. Any other must be known to integrate to one.
    """
    fit = Fit(idata, model, latent, guide, estimator)
    check_same_model(fit)
    rng = np.random.default_rng(random_seed)
    check_normalised(fit.parameters, fit.likelihood.layouts)
    log_prior_mass, prior_se = log_mass(bounds_of(fit.parameters), rng)
    likelihood = fit.likelihood
    density = posterior_density(fit, rng)
    tuning = fresh_tuning(fit, rng)

    def log_joint(position: np.ndarray) -> float:
        log_prior, _, theta = fit.parameters.constrain(position)
        if not np.isfinite(log_prior):
            return -np.inf
        estimate = likelihood.estimate(theta, likelihood.new_seeds(rng), tuning)
        if np.isnan(estimate.log_z):
            raise likelihood.infinite(estimate)
        return log_prior + estimate.log_z

    def log_weights(count: int) -> np.ndarray:
        batch = density.draws(count, rng)
        joints = [log_joint(position) for position in with_progress(batch, "Evidence", progressbar)]
        return joints - density.log_density(batch)

    weights = log_weights(FIRST_DRAWS if draws is None else check_count(draws, "draws"))
    if not np.isfinite(weights).any():
        raise ValueError(
            "Every estimate of the likelihood was zero. Check the fit with `diagnose`."
        )
    wanted = min(int(FIRST_DRAWS * (standard_error(weights) / TARGET_SE) ** 2), MOST_DRAWS)
    if draws is None and wanted > FIRST_DRAWS:
        weights = np.r_[weights, log_weights(wanted - FIRST_DRAWS)]
    if (k := pareto_smoothed(weights)[1]) > GOOD_K:
        warnings.warn(
            f"Pareto k is {k:.2f}, so neither the evidence nor its standard error can be trusted. "
            "Sample for longer, so that the fit covers the whole posterior.",
            stacklevel=2,
        )
    log_evidence = float(logsumexp(weights) - np.log(len(weights)) - log_prior_mass)
    se = float(np.hypot(standard_error(weights), prior_se))
    return Evidence(log_evidence, se, k, len(weights), _observed_checksum(fit.model))


def _observed_checksum(model: pm.Model) -> int:
    """The same for the same numbers, however a model arranges them into variables."""
    data = [np.ravel(Values({})[model.rvs_to_values[rv]]) for rv in model.observed_RVs]
    return zlib.crc32(np.sort(np.concatenate([[], *data])) + 0.0)  # The sum turns -0.0 into 0.0.


def compare_evidence(results: Mapping[str, Evidence]) -> pd.DataFrame:
    """A table of models, best first: log Bayes factors against the best, and probabilities.

    The probabilities take the models as equally likely beforehand. Each figure has its Monte Carlo
    standard error beside it.
    """
    if not results or not all(isinstance(result, Evidence) for result in results.values()):
        raise TypeError("`compare_evidence` takes a dict from names to the results of `evidence`.")
    if len({result.observations for result in results.values()}) > 1:
        raise ValueError(
            f"The models {list(results)} were fitted to different data, so their evidence does "
            "not compare."
        )
    ranked = dict(sorted(results.items(), key=lambda item: -item[1].log_evidence))
    level, se, k = np.array([(r.log_evidence, r.se, r.pareto_k) for r in ranked.values()]).T
    probability = softmax(level)
    sensitivity = np.diag(probability) - np.outer(probability, probability)
    columns = {
        "log_evidence": level,
        "se": se,
        "log_bayes_factor": level - level[0],
        "log_bayes_factor_se": np.r_[0, np.hypot(se[1:], se[0])],
        "probability": probability,
        "probability_se": np.linalg.norm(sensitivity * se, axis=1),
        "pareto_k": k,
    }
    return pd.DataFrame(columns, index=list(ranked))
