"""Evidence and predictive scores against their exact values."""

from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fits import Autoregression, Schools, assert_mean, sample
from scipy import stats
from scipy.special import logsumexp

from pymc_pmmh import MarkovProcess, compare_evidence, compute_group_log_likelihood, evidence, lfo
from pymc_pmmh.analysis.comparison.scores import Prefix

pytestmark = pytest.mark.usefixtures("only_twisted")

QUIET = {"random_seed": 0, "progressbar": False}


@pytest.fixture(
    scope="module", params=[(1.0, "auto"), (1.0, None), (0.15, "auto"), (0.15, None)], ids=str
)
def fit(request):
    noise, guide = request.param
    truth = Autoregression(24, noise, gaps=[17])
    model = truth.model()
    return truth, sample(model, 400, tune=200, guide=guide), {"model": model, "guide": guide}


def test_evidence(fit):
    truth, idata, options = fit
    result = evidence(idata, **options, **QUIET)
    assert result.se < 0.03
    assert result.pareto_k < 0.7
    assert result.log_evidence == pytest.approx(logsumexp(truth.log_joint()), abs=4 * result.se)


@pytest.mark.parametrize("horizon", [1, 3])
def test_lfo(fit, horizon):
    truth, idata, options = fit
    prefixes = np.array([logsumexp(truth.log_joint(length)) for length in range(8, 25)])
    exact = prefixes[horizon:] - prefixes[:-horizon]
    exact = exact[exact != 0]  # A window with no data has no score.
    result = lfo(idata, 8, horizon, **options, **QUIET)
    # Each prefix has an ESS of at least 450, and so an error of at most 0.047.
    np.testing.assert_allclose(result.elpd_i, exact, atol=4 * 0.047)
    assert result.elpd == pytest.approx(exact.sum(), abs=4 * 0.047 * horizon * 2**0.5)
    assert not result.warning


def test_lfo_scores_only_windows_that_have_data():
    """In units this large, an empty window's score of zero would be far from all the others."""
    y = np.array([0.0, 1, np.nan, np.nan, -1, 0.5, np.nan, 0, np.nan]) * 1000
    other = np.where(np.arange(9) == 6, 0, np.nan)
    with pm.Model(coords={"time": range(9)}) as model:
        pm.Normal("unread")
        x = MarkovProcess("x", pm.Normal.dist(), lambda x: pm.Normal.dist(), dims="time")
        pm.Normal("y", x, 1000, observed=y, dims="time")
        pm.Normal("other", 0, 1000, observed=other, dims="time")
        idata = sample(model, 100, chains=1, tune=50)
        result, pairs = (lfo(idata, 1, horizon, draws=100, **QUIET) for horizon in (1, 2))
        with pytest.raises(ValueError, match="no data after the first 8 times"):
            lfo(idata, 8)
    exact = stats.norm.logpdf([1000, -1000, 500, 0, 0], scale=1000)
    assert list(result.elpd_i["time"]) == [1, 4, 5, 6, 7]
    assert list(pairs.elpd_i["time"]) == [1, 3, 4, 5, 6, 7]
    np.testing.assert_allclose(result.elpd_i, exact, atol=0.01)
    assert result.se == pytest.approx(5**0.5 * exact.std(), abs=0.02)


def test_lfo_refits_where_the_posterior_has_moved():
    y = np.r_[np.zeros(10), np.full(30, 3.0)]
    with pm.Model() as model:
        level = pm.Normal("level", 0, 5)
        pm.Normal(
            "y",
            MarkovProcess("x", pm.Normal.dist(level), lambda x: pm.Normal.dist(level), shape=40),
            observed=y,
        )
    result = lfo(idata := sample(model, 300), 5, model=model, **QUIET)
    joint = [stats.multivariate_normal.logpdf(y[:n], cov=25 + 2 * np.eye(n)) for n in (5, 40)]
    assert 0 < result.n_refits < 12
    assert f"Refits of their density: {result.n_refits}." in str(result)
    assert result.elpd == pytest.approx(joint[1] - joint[0], abs=0.27)
    variance = 1 / (1 / 25 + len(y) / 2)  # Of the level, given all the data.
    in_sample = stats.norm.logpdf(y[5:], variance * y.sum() / 2, np.sqrt(2 + variance)).sum()
    assert result.p == pytest.approx(in_sample - (joint[1] - joint[0]), abs=0.6)
    table = az.compare(
        {"a": result, "b": lfo(idata, 5, model=model, random_seed=1, progressbar=False)}
    )
    assert abs(table["elpd_diff"]).max() < 1
    az.plot_compare(table)


def test_lfo_with_a_state_that_hardly_moves_and_an_effect_that_begins_late():
    """One filter could not follow the slope to the end. Before time 30, `law` has its prior."""
    time = np.arange(40)
    y = 0.5 * time - (time >= 30) + 0.1 * np.random.default_rng(0).normal(size=40)
    with pm.Model() as model:
        start = pm.Normal.dist(0, 10, shape=2)
        x = MarkovProcess("x", start, lambda x: pm.Normal.dist(x @ np.tri(2), 0.002), shape=(40, 2))
        pm.Normal("y", x[:, 0] + pm.Normal("law", 0, 10) * (time >= 30), 0.1, observed=y)
        result = lfo(sample(model, 300, chains=1, tune=100), 4, **QUIET)
    lags = np.subtract.outer(time, time)
    root = np.hstack([lags >= 0, lags.clip(0)]) * np.tile(np.r_[10, [0.002] * 39], 2)
    cov = root @ root.T + 100 * np.outer(time >= 30, time >= 30) + 0.01 * np.eye(40)
    joint = [stats.multivariate_normal.logpdf(y[:n], cov=cov[:n, :n]) for n in range(4, 41)]
    np.testing.assert_allclose(result.elpd_i, np.diff(joint), atol=0.3)
    assert not result.warning


def test_a_stray_huge_weight_does_not_spoil_a_prefix():
    log_weights = np.r_[np.random.default_rng(0).normal(-7.5, 1, 5000), -np.inf]
    log_weights[0] = 1
    prefix = Prefix.of(log_weights)
    assert prefix.is_good(1000) and prefix.se > 0.2
    assert prefix.log_evidence == pytest.approx(np.log(5000) - 7, abs=4 * 1000**-0.5)


def test_the_standard_error_of_the_evidence_is_its_spread():
    model = Autoregression().model()
    idata = sample(model, 300)
    results = [
        evidence(idata, draws=200, model=model, guide=None, random_seed=s, progressbar=False)
        for s in range(40)
    ]
    ratio = np.std([r.log_evidence for r in results], ddof=1) / np.mean([r.se for r in results])
    assert abs(np.log(ratio)) < 3.5 / np.sqrt(2 * 39)


def counting(y, highest):
    with pm.Model() as model:
        count = pm.DiscreteUniform("count", 0, highest)
        pm.Normal("y", pm.Normal("z", count, 0.6, shape=len(y)), 0.8, observed=y)
    return evidence(sample(model, 500, latent="z"), model=model, latent="z", **QUIET)


def test_bayes_factors_with_a_discrete_parameter():
    y = np.array([1.0, 2.2, 0.4])
    results = {highest: counting(y, highest) for highest in (9, 1)}
    exact = {
        k: logsumexp(stats.norm.logpdf(y, np.arange(k + 1)[:, None]).sum(axis=1)) - np.log(k + 1)
        for k in results
    }
    table = compare_evidence(results)
    assert list(table.index) == [1, 9]
    assert table.log_evidence[1] == pytest.approx(exact[1], abs=4 * table.se[1])
    assert table.log_bayes_factor[9] == pytest.approx(
        exact[9] - exact[1], abs=4 * table.log_bayes_factor_se[9]
    )
    assert table.probability[1] == pytest.approx(
        1 / (1 + np.exp(exact[9] - exact[1])), abs=4 * table.probability_se[1]
    )
    with pytest.raises(ValueError, match="different data"):
        compare_evidence(results | {"other": counting(y + 1, 9)})


@pytest.mark.parametrize(
    "prior",
    [
        lambda: pm.Flat("a"),
        lambda: pm.Potential("penalty", -(pm.Normal("a") ** 2)),
        lambda: pm.Potential("far", pt.switch(pm.Normal("a", initval=7) > 6, 0, -np.inf)),
    ],
    ids=["flat", "penalty", "far bound"],
)
def test_an_unnormalised_prior_is_refused(prior, monkeypatch):
    monkeypatch.setattr("pymc_pmmh.analysis.comparison.prior_bounds.MOST_DRAWS", 4000)
    with pm.Model() as model:
        prior()
    options = {"estimator": lambda point, rng: -np.sum(point["a"] ** 2)}
    with pytest.raises(ValueError, match="normalised"):
        evidence(sample(model, 20, tune=20, **options), model=model, **options)


@pytest.mark.parametrize(
    ("noise", "guide"), [(1.0, "auto"), (1.0, None), (0.2, "auto"), (0.2, None)]
)
def test_leave_one_group_out(noise, guide):
    truth = Schools(12, noise)
    options = {"model": truth.model(), "latent": "z", "guide": guide}
    idata = sample(options["model"], 1000, latent="z", guide=guide)
    compute_group_log_likelihood(idata, **options, **QUIET)
    # With an ESS near 1,000 and weights whose sd is under 1.2, a score's error is under 0.04.
    np.testing.assert_allclose(
        az.loo(idata, pointwise=True).elpd_i, truth.left_out_scores(), atol=0.15
    )


def schools_with_terms(draws, particles):
    truth = Schools(12, 1.0)
    options = {"model": truth.model(), "latent": "z", "guide": None}
    idata = sample(options["model"], draws, latent="z", guide=None, num_particles=particles)
    return truth, compute_group_log_likelihood(idata, **options, **QUIET)


def test_quiet_group_terms_are_those_that_the_chain_held():
    _, idata = schools_with_terms(20, particles=2000)
    total = idata.log_likelihood.y.sum("group")
    np.testing.assert_allclose(total, idata.sample_stats.log_z_hat, rtol=1e-12)


def test_noisy_group_terms_give_unbiased_weights(monkeypatch):
    # With many fresh estimates in each average, a bias would be too small to see.
    monkeypatch.setattr("pymc_pmmh.analysis.comparison.groups.MOST_REPEATS", 1)
    truth, idata = schools_with_terms(2000, particles=4)
    ratios = np.exp(truth.left_out_scores() - idata.log_likelihood.y)
    assert_mean(ratios.mean("group"), 1, 0.03)


@pytest.mark.parametrize("shared", [True, False])
def test_leave_one_series_out(shared):
    y = np.random.default_rng(0).normal(size=(8, 3)) + 1
    with pm.Model(coords={"site": range(8), "time": range(3)}) as model:
        level = pm.Normal("level", shape=1 if shared else 8)
        x = MarkovProcess(
            "x", pm.Normal.dist(), lambda x: pm.Normal.dist(x), panel="site", dims=("site", "time")
        )
        pm.Normal("y", x + level[:, None], observed=y, dims=("site", "time"))
    if not shared:
        with pytest.raises(ValueError, match=r"their own \['level'\]"):
            compute_group_log_likelihood(sample(model, 5, tune=5), model=model)
        return
    own = np.minimum.outer(range(1, 4), range(1, 4)) + np.eye(3)

    def log_evidence(rows):
        return stats.multivariate_normal.logpdf(
            rows.ravel(), cov=1 + np.kron(np.eye(len(rows)), own)
        )

    idata = compute_group_log_likelihood(sample(model), model=model, **QUIET)
    exact = [log_evidence(y) - log_evidence(np.delete(y, i, axis=0)) for i in range(8)]
    np.testing.assert_allclose(az.loo(idata, pointwise=True).elpd_i, exact, atol=0.1)


@pytest.mark.parametrize("reads_state", [False, True])
def test_an_infinite_density_that_the_chain_never_met_is_an_error(reads_state):
    def below_the_spike(point, rng):
        return {"mu": rng.uniform(-1.4, 1.4)}, 0.0

    with pm.Model(coords={"time": range(4)}) as model:
        mu, x = pm.Normal("mu"), MarkovProcess("x", 0.0, pm.Normal.dist, dims="time")
        pm.Normal("y", x + mu, observed=np.zeros(4), dims="time")
        height = pt.switch(mu > 1.5, np.inf, x[2] / 9 if reads_state else 0)
        pm.CustomDist("spike", height, logp=lambda value, height: height, observed=0.0)
        idata = sample(model, 20, tune=0, guide=None, num_particles=20, proposal=below_the_spike)
        for function in (evidence, partial(lfo, min_observations=2)):
            with pytest.raises(ValueError, match="likelihood is infinite"):
                function(idata, guide=None, **QUIET)


def test_a_name_that_ends_in_observed_is_kept():
    with pm.Model() as model:
        z = pm.Normal("z", pm.Normal("mu"), shape=3)
        pm.Normal("cases_observed", z, observed=np.zeros(3))
    idata = sample(model, 5, tune=5, latent="z")
    compute_group_log_likelihood(idata, model=model, latent="z", **QUIET)
    assert list(idata.log_likelihood.data_vars) == ["cases_observed"]
