"""Fits from version 0.1.0 or another kind of CPU work, and still refuse another model."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import xarray as xr
from fits import Autoregression, Schools, assert_marginal, assert_mean, ricker, sample
from format_1 import old_models
from format_1.old_models import GROUPS, HEALTHY, SERIES, load
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import stats
from scipy.special import logsumexp

import pymc_pmmh as pp
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.fits.same_model import check_same_model

matplotlib.use("Agg")
QUIET = {"random_seed": 1, "progressbar": False}
SAMPLE = QUIET | {"cores": 1, "compute_convergence_checks": False}


def unrebuildable(idata):
    """As if another version had made it: no seed gives the estimate that was stored."""
    idata = idata.copy(deep=True)
    idata.sample_stats.u_seed[:] ^= 1
    if "made_by" in idata.sample_stats:
        idata.sample_stats.made_by[:] = "pymc_pmmh 0.1.1 on another CPU"
    return idata


@pytest.fixture(params=HEALTHY)
def old(request):
    """The name of a fit of format 1, the fit, and the arguments that go with it."""
    build, options = HEALTHY[request.param]
    given = {key: options[key] for key in ("latent", "estimator") if key in options}
    return request.param, load(request.param), given | {"model": build()}


def autoregression(y, noise):
    truth = Autoregression(len(y), noise)
    truth.y = y
    return truth


def log_evidence(name):
    if name == "series":
        return logsumexp(autoregression(SERIES, 0.1).log_joint())
    if name == "panel":
        towns = [autoregression(y, 0.7) for y in SERIES.reshape(3, 4)]
        grid = towns[0].grid
        prior = stats.lognorm.logpdf(grid, 0.4, scale=np.exp(-0.3)) + np.log(grid[1] - grid[0])
        return logsumexp(sum(town.log_joint() - prior for town in towns) + prior)
    if name == "effects":
        return stats.multivariate_normal.logpdf(GROUPS, cov=4 + 2 * np.eye(8))
    return stats.multivariate_normal.logpdf([0.5, 1], cov=1 + np.eye(2)) + np.log(2 * np.pi) / 2


@pytest.mark.filterwarnings("error:An array in the model")
@pytest.mark.parametrize("rebuilt", [True, False])
def test_format_1_is_resumed_into_one_whole_fit(old, rebuilt, tmp_path):
    _, first, options = old
    first = first if rebuilt else unrebuildable(first)
    pp.resume(first, 5, **options, **SAMPLE).to_netcdf(tmp_path / "longer.nc")
    options.pop("latent", None)
    whole = pp.resume(xr.load_datatree(tmp_path / "longer.nc"), 5, **options, **SAMPLE)
    whole.to_netcdf(tmp_path / "whole.nc")
    xr.testing.assert_equal(whole.posterior.isel(draw=slice(20)), first.posterior)
    assert list(whole.sample_stats.draw) == list(range(30))
    assert ["did not record" in by for by in whole.sample_stats.made_by[0, 19:21].values] == [1, 0]
    assert pp.replay(whole, 1, 29, **options).log_z_hat == whole.sample_stats.log_z_hat[1, 29]
    assert pp.diagnose(whole, **options, **QUIET).noise.max() < 2


def test_format_1_gives_the_evidence(old):
    name, idata, options = old
    result = pp.evidence(unrebuildable(idata), draws=1000, **options, **QUIET)
    assert result.log_evidence == pytest.approx(log_evidence(name), abs=4 * result.se)
    assert result.se < 0.06


def test_format_1_gives_scores_forecasts_and_plots():
    idata, model = unrebuildable(load("series")), old_models.series()
    truth = autoregression(SERIES, 0.1)
    exact = logsumexp(truth.log_joint()) - logsumexp(truth.log_joint(8))
    assert pp.lfo(idata, 8, model=model, **QUIET).elpd == pytest.approx(exact, abs=0.2)
    for fit, own in ((idata, model), (load("panel"), old_models.panel())):
        future = pp.forecast(fit, 1, model=own, **QUIET)
        noise = (
            future.predictions.x[..., 0] - 0.8 * fit.posterior.x[..., -1]
        ) / fit.posterior.sigma
        assert stats.kstest(noise.values.ravel(), "norm").pvalue > 1e-3
        assert pp.plot_states(fit, forecast=future, model=own).viz["plot"].data_vars
        assert len(pp.plot_estimator(fit, model=own, **QUIET).viz["plot"].data_vars) == 3


def test_group_terms_that_cannot_be_rebuilt_are_quiet_and_give_unbiased_weights():
    idata, model = unrebuildable(load("effects")), old_models.effects()
    pp.compute_group_log_likelihood(idata, model=model, latent="z", **QUIET)
    exact = stats.norm.logpdf(GROUPS, idata.posterior.mu.values[..., None], 2**0.5)
    errors = idata.log_likelihood.y.values - exact
    assert errors.std(axis=(0, 1)).max() < 0.2
    assert_mean(np.exp(-errors).mean(axis=2), 1, 0.01)
    terms = pp.compute_group_log_likelihood(load("panel"), model=old_models.panel(), **QUIET)
    assert list(terms.log_likelihood.town) == ["c", "a", "b"]


def test_format_1_refuses_another_model(old):
    name, idata, options = old
    options["model"] = HEALTHY[name][0](change=3.0)
    for function in (pp.diagnose, pp.evidence, pp.plot_estimator):
        with pytest.raises(ValueError, match="another likelihood"):
            function(idata, **options)


@pytest.mark.filterwarnings("error:An array in the model")
def test_format_1_knows_its_data(monkeypatch):
    idata = load("series")
    check_same_model(Fit(idata, freeze_dims_and_data(old_models.series()), None))
    monkeypatch.setattr(old_models, "SERIES", SERIES * (1 + 2e-16))
    with pytest.warns(UserWarning, match="last digits"):
        check_same_model(Fit(idata, old_models.series(), None))
    monkeypatch.setattr(old_models, "SERIES", SERIES + 1e-6)
    with pytest.raises(ValueError, match="data differ"):
        Fit(idata, old_models.series(), None)


def test_replay_names_the_version_that_it_needs():
    with pytest.raises(ValueError, match=r"the fit is by pymc_pmmh 0\.1\.0 on a CPU"):
        pp.replay(unrebuildable(load("panel")), 0, 0, model=old_models.panel())


@pytest.fixture(scope="module", params=["generic CPU", "last digits"])
def abroad(request, tmp_path_factory):
    options = {"draws": 30, "tune": 60, "num_particles": 500, "guide": None, "moves_per_draw": 4}
    if request.param == "last digits":
        idata = sample(ricker(60), **options)
        idata.sample_stats.u_theta[:] *= 1 + 4e-16
        return idata
    file = tmp_path_factory.mktemp("abroad") / "fit.nc"
    script = f"import fits; fits.sample(fits.ricker(60), **{options}).to_netcdf({str(file)!r})"
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment, check=True
    )
    idata = xr.load_datatree(file)
    assert idata.sample_stats.made_by[0, 0].item().endswith(" on generic")
    return idata


def test_a_chaotic_fit_from_another_cpu(abroad):
    model, tuning = ricker(60), []
    fit = Fit(abroad, model, None)
    if not (lost := [draw for draw in (29, 59) if not fit.held(draw)]):
        assert "generic" in fit.row(0)["made_by"]
        pytest.skip("This CPU computes as the generic one does.")
    with pytest.raises(ValueError, match="but the fit stored"):
        pp.replay(abroad, lost[0] // 30, 29, model=model)
    longer = pp.resume(
        abroad, 5, model=model, callback=lambda trace, draw: tuning.append(draw.tuning), **SAMPLE
    )
    assert tuning == 2 * ([True] * 75 + [False] * 5)
    np.testing.assert_array_equal(
        pp.replay(longer, 0, 30, model=model).path, longer.posterior.x[0, 30]
    )
    assert pp.diagnose(abroad, model=model, **QUIET).noise.min() > 0
    assert np.isfinite(pp.forecast(abroad, 2, model=model, **QUIET).predictions.x).all()
    with pytest.raises(ValueError, match="another likelihood"):
        pp.resume(abroad, 5, model=ricker(60, detection=10.01))


def test_an_exact_fit_of_another_version_refuses_the_least_change():
    idata = unrebuildable(sample(model := Autoregression().model(), 30, tune=0))
    for shift, outcome in (1e-8, nullcontext()), (0.01, pytest.raises(ValueError, match="another")):
        for name in ("lp", "log_z_hat"):
            idata.sample_stats[name] += shift
        with outcome:
            check_same_model(Fit(idata, model, None))


def test_short_stretches_that_each_estimate_again_give_the_posterior():
    truth = Autoregression()
    idata = sample(model := truth.model(), 100, num_particles=20, guide=None, moves_per_draw=15)
    for _ in range(3):
        idata = pp.resume(unrebuildable(idata), 400, model=model, **SAMPLE)
    assert_marginal(idata.posterior.sigma, truth.grid, truth.posterior())


@pytest.mark.parametrize(
    "build, options",
    [
        (Autoregression(200).model, {"num_particles": 3, "moves_per_draw": 1}),
        (Autoregression(200).model, {"num_particles": 30, "tune": 0, "draws": 1}),
        (Schools(500).model, {"num_particles": 1, "latent": "z"}),
    ],
    ids=["stuck", "one draw", "held seeds"],
)
def test_very_noisy_estimates_are_not_taken_for_another_model(build, options):
    model = build()
    idata = unrebuildable(sample(model, **{"draws": 50, "tune": 30, "guide": None} | options))
    check_same_model(Fit(idata, model, None))
    for name in ("lp", "log_z_hat"):
        idata.sample_stats[name] += 1000
    with pytest.raises(ValueError, match="another likelihood"):
        check_same_model(Fit(idata, model, None))
