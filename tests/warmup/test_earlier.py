"""A warm start saves work, and gives the exact posterior whatever the earlier fit was."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from fits import assert_mean, sample

from pymc_pmmh import PMMH
from pymc_pmmh.estimators.likelihood import Likelihood
from pymc_pmmh.model.structure import Structure
from pymc_pmmh.warmup.earlier import earlier_draws, earlier_positions
from pymc_pmmh.warmup.start import first_state


def weekly(weeks, shift=0.0, **options):
    """Each week's rate has a prior sd of 3 and is seen with an sd of 0.5, by a noisy estimator."""
    y, calls = shift + np.sin(np.arange(weeks)), []

    def estimator(point, rng):
        calls.append(1)
        return -2 * ((point["rate"] - y) ** 2).sum() + 0.4 * rng.normal() - 0.4**2 / 2

    def before_the_first_draw(trace, draw):
        if draw.tuning:
            spent[draw.chain] = spent.get(draw.chain, 0) + len(calls)
        calls.clear()

    with pm.Model(coords={"week": range(weeks)}) as model:
        pm.Normal("rate", 0, 3, dims="week")
    spent, extra = {}, {"callback": before_the_first_draw}
    idata = sample(model, 1000, tune=500, estimator=estimator, sample_options=extra, **options)
    precision = 4 + 1 / 9
    white = (idata.posterior.rate.values - 4 * y / precision) * precision**0.5
    assert_mean(white, 0, 0.05)
    assert_mean(white**2, 1, 0.08)
    return idata, sum(spent.values())


@pytest.mark.parametrize("weeks", [3, 24])
def test_a_week_more_and_a_posterior_that_has_moved_far(weeks):
    earlier, cold = weekly(weeks - 1)
    assert weekly(weeks, warm_start=earlier)[1] < cold * (0.6 if weeks > 10 else 1.3)
    weekly(weeks, shift=6.0, warm_start=earlier.isel(chain=[0]))


def test_parameters_match_by_name_and_label():
    rng, dims = np.random.default_rng(0), ("chain", "draw")
    old = {
        "b": ((*dims, "town"), rng.normal([30, 10, 99], size=(1, 300, 3))),
        "scale": (dims, 5 + rng.random((1, 300))),
        "shares": ((*dims, "shares_dim_0"), rng.dirichlet([1, 90], (1, 300))),
        "gone": (dims, rng.random((1, 300))),
    }
    idata = xr.DataTree.from_dict({"posterior": xr.Dataset(old, {"town": ["c", "a", "z"]})})
    with pm.Model(coords={"town": ["a", "b", "c"]}) as model:
        pm.Normal("b", 20, 5, dims="town"), pm.HalfNormal("scale", 5)
        pm.Dirichlet("shares", np.full(3, 5.0))
    parameters = Structure(model, [], {}).parameters
    positions = earlier_positions(earlier_draws(idata, parameters).isel(chain=0), parameters, rng)
    thetas = np.array([parameters.constrain(own)[2] for own in positions])
    np.testing.assert_allclose(thetas[:, [0, 2]], old["b"][1][0, 1:][:, [1, 0]])
    np.testing.assert_allclose(thetas[:, 3], old["scale"][1][0, 1:])
    assert_mean(thetas[None, :, [1, 4, 5, 6]], [20, 1 / 3, 1 / 3, 1 / 3])
    assert 3.5 < thetas[:, 1].std() < 6.5


def test_a_fit_that_cannot_serve_is_refused_or_passed_over():
    draws = xr.Dataset({"a": (("chain", "draw"), -1 - np.random.default_rng(0).random((1, 50)))})
    idata = xr.DataTree.from_dict({"posterior": draws})
    with pm.Model() as model:
        pm.HalfNormal("a")
        with pytest.raises(TypeError, match="`warm_start` must be"):
            PMMH(latent=[], warm_start={"a": 1.0})
        with pytest.raises(ValueError, match="none of the model's parameters"):
            PMMH(latent=[], warm_start=xr.DataTree.from_dict({"posterior": draws.rename(a="b")}))
    assert_mean(sample(model, latent=[], warm_start=idata).posterior.a, (2 / np.pi) ** 0.5, 0.03)


def test_an_earlier_draw_spares_the_search_for_a_start_unless_it_is_now_impossible():
    calls, rng = [], np.random.default_rng(0)
    with pm.Model() as model:
        pm.Normal("a")
    likelihood = Likelihood(
        model, estimator=lambda point, _: calls.append(1) or (0.0 if point["a"] < 2 else -np.inf)
    )
    assert first_state(likelihood, np.zeros(1), None, rng, np.array([1.5])).position == 1.5
    assert len(calls) == 1
    assert abs(first_state(likelihood, np.zeros(1), None, rng, np.array([2.5])).position) < 1
