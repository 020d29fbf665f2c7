"""Whether the sampler worked."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr
from arviz_stats.base import array_stats
from scipy.stats import chi2

from pymc_pmmh.analysis.diagnosis.outliers import SURPRISE, outlying_times, predictive_densities
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.fits.lost_states import check_paths
from pymc_pmmh.analysis.fits.same_model import check_same_guide, check_same_model
from pymc_pmmh.analysis.output import with_progress
from pymc_pmmh.estimators.likelihood import SHARED
from pymc_pmmh.estimators.noise import variance
from pymc_pmmh.mcmc.alerts import round_up
from pymc_pmmh.stats import read_keeps_seeds

POINTS, REPEATS = 20, 8
NOISY = 3.0
"""A variance of log Ẑ at which chains stick."""
SPREAD_VALUES, SUSPECT_VALUES = 100, 20
"""Of a latent variable's values, we test some evenly spread, and those where chains differ most."""
WORKED = "The sampler shows no fault. This does not say whether the model suits the data."


@dataclass(frozen=True)
class Diagnosis:
    """Print it for the verdict."""

    noise: np.ndarray
    """The standard deviation of log Ẑ at some of the posterior draws."""
    longest_stuck: int
    """The most draws in a row in which a chain accepted nothing."""
    hard_times: list[Any]
    """The times whose data the model finds far more surprising than the rest."""
    summary: list[str]
    problems: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        verdict = WORKED if self.ok else "The run needs attention."
        return "\n".join([verdict, *self.summary, *(f"- {problem}" for problem in self.problems)])


class Finding(NamedTuple):
    text: str
    is_problem: bool = False


def noise_at_draws(
    fit: Fit, rng: np.random.Generator, progressbar: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Some draws, and at each the variance of log Ẑ that the chain feels under its own settings."""
    likelihood, draws = fit.likelihood, fit.spread(POINTS)
    check_same_guide(fit)
    check_same_model(fit)
    one_by_one = likelihood.units > 1 and not (likelihood.owners() == SHARED).any()
    felt = []
    for draw in with_progress(draws, "Measuring noise", progressbar):
        variances = variance(np.array([fit.fresh(draw, rng).by_unit for _ in range(REPEATS)]))
        held = likelihood.is_smooth & read_keeps_seeds(fit.row(draw))
        if held.any():  # These groups are refreshed one by one, so their noise does not add up.
            variances = np.r_[variances[~held], variances[held].mean()]
        felt.append(variances.max() if one_by_one else variances.sum())
    return draws, np.array(felt)


def _longest_stuck(accepted: np.ndarray) -> int:
    edges = (np.flatnonzero(np.r_[True, chain > 0, True]) for chain in accepted)
    return max(int(np.diff(own).max()) - 1 for own in edges)


def _noise_findings(fit: Fit, variances: np.ndarray) -> Iterator[Finding]:
    typical, high = np.quantile(variances, [0.5, 0.9])
    yield Finding(
        f"Noise of log Ẑ: sd {typical**0.5:.2f} typically, and {high**0.5:.2f} in the noisiest "
        "tenth of the posterior."
    )
    if high > 2 * NOISY or typical > NOISY:
        advice = "Make `estimator` less noisy"
        if particles := int(fit.stats["num_particles"].max()):
            advice = f"Use `num_particles={round_up(particles * high)}` or more"
        yield Finding(f"The estimate is too noisy: an sd near 1 is needed. {advice}.", True)


def _chain_findings(fit: Fit, stuck: int) -> Iterator[Finding]:
    chains, length = fit.shape
    accepted = float(fit.stats["accepted"].mean())
    yield Finding(
        f"Longest stuck stretch: {stuck} of {length} draws; {accepted:.0%} of moves accepted."
    )
    if stuck * int(fit.stats["moves"].max()) >= 100 and stuck >= 0.05 * length:
        advice = "Fit again with a longer `tune`."
        if not all(settings.method.is_exact for settings in fit.tuning(0)):
            advice = (
                "Even where the noise is low, a rare lucky estimate can hold it. Fit again with "
                "several times the `num_particles`, and if that does not help, a longer `tune`."
            )
        yield Finding(f"A chain sticks. {advice}", True)
    if invalid := int(fit.stats["invalid"].sum()):
        advice = "Bound the priors, or mend the model."
        yield Finding(
            f"{invalid} moves met particles with an invalid draw or a NaN. {advice}", True
        )
    if fit.thetas.size and length >= 4:
        draws = fit.thetas.T[np.ptp(fit.thetas, axis=0) > 0].reshape(-1, chains, length)
        ess = float(array_stats.ess(draws).min()) if draws.size else 1.0
        rhat = float(array_stats.rhat(draws).max()) if draws.size and chains > 1 else 1.0
        between = f", largest R-hat {rhat:.3f}" if chains > 1 else ""
        yield Finding(f"Parameters: smallest bulk ESS {ess:.0f}{between}.")
        if rhat > 1.01 + 4 / max(ess, 100) or ess < 50 * chains:
            advice = "Take more draws, for instance with `resume`."
            yield Finding(f"The chains have not converged. {advice}", True)


def _path_findings(fit: Fit) -> Iterator[Finding]:
    try:
        check_paths(fit)
    except ValueError as error:
        yield Finding(str(error), True)
    is_exact = all(settings.method.is_exact for settings in fit.tuning(0))
    for rv in fit.likelihood.structure.latents:
        if rv.name in fit.posterior and fit.shape[1] >= 4:
            draws = fit.posterior[rv.name].transpose("chain", "draw", ...)
            yield from _mixing_findings(draws, is_exact)


def _mixing_findings(latent: xr.DataArray, is_exact: bool = False) -> Iterator[Finding]:
    """R-hat and ESS of a latent variable, with allowance for testing many values at once."""
    chains, length = latent.shape[:2]
    values = latent.values.reshape(chains, length, -1).astype(float, copy=False)
    spread = values.std(axis=(0, 1))
    if not len(varying := np.flatnonzero(spread > 1e-9 * abs(values[0, 0]))):
        return
    apart = values.mean(axis=1).std(axis=0)[varying] / spread[varying]
    even = varying[np.unique(np.linspace(0, len(varying) - 1, SPREAD_VALUES).astype(int))]
    tested = np.r_[even, varying[np.argsort(apart)[-SUSPECT_VALUES:]]]
    draws = np.moveaxis(values[..., tested], -1, 0)
    with np.errstate(all="ignore"):  # A value may be constant within a chain.
        ess = float(np.nanquantile(array_stats.ess(draws[: len(even)]), 0.1))
        rhats = array_stats.rhat(draws, method="z_scale") if chains > 1 else np.ones(1)
    rhat = np.nanmax(rhats)
    between = f", largest R-hat {rhat:.3f}" if chains > 1 else ""
    yield Finding(f"Latent '{latent.name}': bulk ESS above {ess:.0f} for nine in ten{between}.")
    # By chance alone, R-hat exceeds 1 by about a chi-squared variate over twice the ESS.
    limit = 1.05 + chi2.isf(1e-3 / len(varying), 2 * chains - 1) / (2 * max(ess, 50 * chains))
    if rhat > limit or ess < 25 * chains:
        index = np.unravel_index(tested[np.nanargmax(rhats)], latent.shape[2:])
        at = zip(latent.dims[2:], index, strict=True)
        worst = ", ".join(f"{dim} {_label(latent.get_index(dim)[i])}" for dim, i in at)
        where = f", least of all at {worst}" if worst and rhat > limit else ""
        advice = "Take more draws." if is_exact else "Take more draws, or use more particles."
        yield Finding(f"The draws of '{latent.name}' have not converged{where}. {advice}", True)


def _method_findings(fit: Fit) -> Iterator[Finding]:
    """For each filter, the methods that the chains got, and what stood in the way of a better."""
    tunings = [fit.tuning(chain * fit.shape[1]) for chain in range(fit.shape[0])]
    for i, layout in enumerate(fit.likelihood.layouts):
        estimator, used = fit.likelihood.estimators[i], [tuning[i] for tuning in tunings]
        methods = sorted({settings.method for settings in used})
        text = " or ".join(f"the {method.label}" for method in methods)
        if methods[0].is_exact:
            text += ", which is exact"
        else:
            counts = sorted({settings.particles for settings in used})
            text += f", with {counts[0]:,}{f' to {counts[-1]:,}' * (len(counts) > 1)} particles"
        if (best := estimator.methods[0]).is_exact and best not in methods:
            text += f'; `guide="auto"` would use the {best.label}, which is exact'
        yield Finding(f"Method for {layout.name}: {'; '.join([text, *estimator.obstacles])}.")


def _outlier_findings(name: str, densities: xr.DataArray, hard: list[Any]) -> Iterator[Finding]:
    if ((densities["doubt"] > SURPRISE).sum("time") > densities.count("time") / 2).any():
        yield Finding(
            f"Outliers may go unseen: the filter of {name} that seeks them loses the data."
        )
    if hard:
        more = f" and {len(hard) - 5} more" if len(hard) > 5 else ""
        yield Finding(
            f"The data of {name} are outlying at time {', '.join(map(_label, hard[:5]))}{more}. "
            "Check them, or give the observations heavier tails.",
            True,
        )


def _label(time: Any) -> str:
    return str(time).removesuffix(" 00:00:00")


def diagnose(
    idata: xr.DataTree, *, model: pm.Model | None = None, latent: Any = None, guide: Any = "auto",
    estimator: Callable[..., Any] | None = None, random_seed: Any = None, progressbar: bool = True,
) -> Diagnosis:  # fmt: skip
    """Say in a few lines whether the sampler worked, and what to change if not.

    `model`, `guide` and `estimator` are those that `PMMH` had.
    """
    # A fit stores its methods, so the better ones can be at hand even if it did without them.
    fit = Fit(idata, model, latent, "auto" if guide is None else guide, estimator)
    rng = np.random.default_rng(random_seed)
    _, variances = noise_at_draws(fit, rng, progressbar)
    stuck = _longest_stuck(fit.stats["accepted"].values)
    findings = [
        *_method_findings(fit),
        *_noise_findings(fit, variances),
        *_chain_findings(fit, stuck),
        *_path_findings(fit),
    ]
    hard_times = []
    for process in fit.likelihood.processes:
        hard = outlying_times(densities := predictive_densities(fit, process, rng))
        hard_times += hard
        findings += _outlier_findings(process.name, densities, hard)
    summary = [text for text, is_problem in findings if not is_problem]
    problems = [text for text, is_problem in findings if is_problem]
    return Diagnosis(np.sqrt(variances), stuck, hard_times, summary, problems)
