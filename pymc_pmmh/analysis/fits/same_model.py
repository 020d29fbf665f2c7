"""Whether a model is the one that made a fit, which may come from another CPU or version."""

import numpy as np
from scipy.special import softmax
from scipy.stats import t as student

from pymc_pmmh import stats as stored
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.estimators.noise import variance
from pymc_pmmh.model.digests import model_digest

POINTS = 12
"""The draws at which the model is compared with the fit."""
FEWEST, MOST = 8, 256
"""Fresh estimates at each of them."""
FALSE_ALARM, SDS = 1e-5, 6
"""How rarely the right model may be refused, and how many standard deviations are beyond luck."""


def check_same_model(fit: Fit) -> None:
    """Raise a `ValueError` unless the model has the fit's priors and likelihood."""
    if _other_priors(fit):
        raise ValueError("The model's priors differ from those of the fit. Build the same one.")
    if _other_likelihood(fit):
        raise ValueError(
            "The model, `guide` or `estimator` differs from the fit's: it gives another "
            "likelihood at the fit's draws. Pass the same as `PMMH` had."
        )


def check_same_guide(fit: Fit) -> None:
    if not fit.has_same_guide:
        raise ValueError("`guide` differs from the fit's. Pass the same as `PMMH` had.")


def _other_priors(fit: Fit) -> bool:
    for draw in fit.spread(POINTS):
        row, (log_prior, *_) = fit.row(draw), fit.parameters.constrain(fit.positions[draw].copy())
        slack = 1e-7 * (1 + abs(log_prior)) + 1e-12 * abs(row["lp"])
        if not abs(row["lp"] - row["log_z_hat"] - log_prior) <= slack < np.inf:
            return True
    return False


def _other_likelihood(fit: Fit) -> bool:
    """If the stored estimates can be rebuilt, it is the same. If not, other evidence is sought."""
    if fit.has_same_guide and all(fit.held(draw) for draw in fit.spread(2)):
        return False
    last, made_here = fit.row(-1), stored.made_by()
    if last["made_by"].split(" on ")[0] == made_here.split(" on ")[0]:
        if last["model_digest"] != model_digest(fit.model):
            return True
        if not fit.has_same_guide:
            return False
    if last["made_by"] == made_here and not fit.likelihood.layouts and _answers_otherwise(fit):
        return True
    return _other_level(fit)


def _answers_otherwise(fit: Fit) -> bool:
    """Whether a black box gives another Ẑ for a stored seed, and chaos or chance cannot be why."""
    again = fit.rerun(-1)
    nudged = fit.likelihood.estimate(again.theta * (1 + 1e-14), again.seeds, again.tuning).log_z
    gap = abs(again.log_z - fit.row(-1)["log_z_hat"])
    return abs(nudged - again.log_z) < 1e-6 * gap and gap > 1e-6 and not fit.held(0)


def _other_level(fit: Fit) -> bool:
    """Whether the stored log Ẑ lie above or below fresh ones by more than noise can explain.

    A chain holds an estimate with a chance in proportion to its value. So a stored one should lie
    between the plain mean of fresh ones and their mean under those weights. A wrong model is often
    noisy, and so the allowances come from the chain's own record wherever it has one.
    """
    rng, log_z = np.random.default_rng(0), fit.stats["log_z_hat"].values.ravel()
    draws = rng.permutation(np.unique(log_z, return_index=True)[1])[:POINTS]

    def fresh(draw: int, repeats: int) -> np.ndarray:
        """By repeat and unit. The first column is for the data that read no latent value."""
        runs = (fit.fresh(draw, rng) for _ in range(repeats))
        return np.fmax([[run.exact, *run.by_unit] for run in runs], -np.inf)

    # The weighted mean needs enough estimates that the chain would have accepted several.
    rates = np.r_[1, _renewal_rates(fit)]
    is_quiet = variance(fresh(draws[0], 2 * FEWEST)).max() < 0.25
    needed = int(2 * FEWEST / np.quantile(rates, 0.25, method="lower"))
    repeats = FEWEST if is_quiet else min(needed, MOST)
    gaps, variances = [], []
    for draw in draws:
        estimates = fresh(draw, repeats)
        if (finite := estimates > -1e100).any(axis=0).all():
            weights = np.array([finite / finite.sum(axis=0), softmax(estimates, axis=0)])
            gaps.append(log_z[draw] - (weights * np.where(finite, estimates, 0)).sum(axis=(1, 2)))
            variances.append(variance(estimates))
    if not gaps:  # Every estimate was zero, which is no surprise only if the chain found the same.
        return fit.has_same_guide and rates.min() * repeats > 1

    noise, count = np.mean(variances, axis=0), len(gaps)
    above_plain, above_weighted = np.median(gaps, axis=0)
    # The fit's guide may have been noisier than today's. What its chains accepted bounds the luck.
    had_guide = stored.has_learnt_guide(fit.likelihood, fit.row(-1))
    luck = -1.5 * np.log(rates).sum() * had_guide
    error = SDS * np.sqrt(noise.sum() + 2 * luck)
    if count > 1:  # The spread of the stored values, or of the gaps, bounds their noise too.
        spread = min(np.std(gaps, axis=0, ddof=1)[1], np.std(log_z[draws], ddof=1))
        of_median = 1.25 * spread / np.sqrt(count)
        error = min(error, of_median * student.isf(FALSE_ALARM, count - 1))
        luck = min(luck, 10 + 2 * spread**2)
    slack = error + luck + 1e-6 * (1 + abs(log_z).max())
    # The weighted mean is too low: slightly for most units, but by a lot where the chain sticks.
    renewals = rates * repeats
    sticks = (renewals <= 4) & ~is_quiet
    bias = np.where(sticks, SDS * np.sqrt(noise), np.minimum(noise / 4, 6 / renewals)).sum()
    return above_plain < -slack or (fit.has_same_guide and above_weighted > slack + bias)


def _renewal_rates(fit: Fit) -> np.ndarray:
    """For each unit, a low bound on the share of fresh estimates that the chains accepted."""
    seeds = fit.stats["u_seed"].values.reshape(*fit.shape, -1)[..., : fit.likelihood.units]
    rates = (np.diff(seeds, axis=1) != 0).sum(axis=(0, 1)) / int(fit.stats["moves"].sum())
    if not stored.read_keeps_seeds(fit.row(-1)):
        rates = np.maximum(rates, float(fit.stats["accepted"].mean()) * (rates > 0))
    return np.maximum(rates, 1e-4)
