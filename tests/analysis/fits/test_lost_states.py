"""Fits of version 0.1.0 that lost their last state are told from those that did not."""

import numpy as np
import pymc as pm
import pytest
from fits import sample
from format_1.old_models import LARGE, counts, load, long_walk

import pymc_pmmh
from pymc_pmmh import MarkovProcess
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.analysis.fits.lost_states import has_lost_state

LOST = "last state of 'x' is lost.*run again"


@pytest.mark.parametrize("name", LARGE)
def test_a_lost_state_is_reported(name):
    with pytest.raises(ValueError, match=LOST):
        pymc_pmmh.resume(load(name), 1, model=LARGE[name][0]())


def test_diagnose_reports_it_as_a_problem():
    verdict = pymc_pmmh.diagnose(load("lost_to_zero"), model=long_walk(100), progressbar=False)
    assert any("last state of 'x' is lost" in problem for problem in verdict.problems)


def is_lost(idata, model, particles=None, guided=None):
    """What would be said of these paths, had version 0.1.0 made them with these settings."""
    idata = idata.copy(deep=True)
    for column, value in enumerate((particles, guided)):
        if value is not None:
            idata.sample_stats.u_tuning[..., column] = value
    fit = Fit(idata, model, None)
    return has_lost_state(fit, fit.likelihood.processes[0])


@pytest.mark.parametrize(
    "name, particles, lost",
    [
        ("lost_to_zero", 872, False),  # 100 steps × 872 particles × 3 rows are just under 2¹⁸.
        ("lost_to_zero", 873, True),
        ("lost_to_copy", 19_972, False),  # Segments of 70 steps.
        ("lost_to_copy", 19_973, True),  # Two of 69.
        ("lost_to_copy", 20_261, False),  # Segments of 68.
        ("lost_to_copy", 1000, False),  # One segment would have left zeros.
    ],
)
def test_the_sizes_at_which_states_were_lost(name, particles, lost):
    assert is_lost(load(name), LARGE[name][0](), particles) == lost


def test_a_path_that_was_not_stored_has_lost_nothing():
    idata = load("lost_to_zero")
    path = idata.posterior["x"]
    del idata.posterior["x"]
    assert not is_lost(idata, long_walk(100))
    idata.posterior["twice"] = 2 * path
    assert is_lost(idata, long_walk(100))


def test_paths_decide_where_a_guide_s_rows_are_unknown():
    """With one row for each of up to 40 counts, some frames would have filled segments of 200."""
    model = counts()
    idata = sample(model, 60, chains=1, tune=20, num_particles=100, moves_per_draw=4)
    assert not is_lost(idata, model, 996, True)
    idata.posterior.x[..., -1] = idata.posterior.x[..., 198]
    assert is_lost(idata, model, 996, True)


def test_only_the_longest_series_of_a_panel_is_lost_and_true_zeros_are_not():
    times = np.where(np.arange(100) < [[60], [100]], np.arange(100), np.nan)
    with pm.Model(coords={"site": range(2), "time": range(100)}) as model:
        survival = pm.Beta("survival", 5, 5)
        x = MarkovProcess(
            "x", 3, lambda x: pm.Binomial.dist(x, survival),
            panel="site", dims=("site", "time"), times=times,
        )  # fmt: skip
        pm.Normal("y", x[:, :2], observed=np.full((2, 2), 2.0))
    idata = sample(model, 4, chains=1, tune=0, num_particles=8, guide=None)
    assert not idata.posterior.x[..., -1].any()
    assert not is_lost(idata, model, 200, True), "it has died out, as new paths do"
    idata.posterior.x[:, :, 0, 59:] = 1
    assert is_lost(idata, model, 2000, False)
    idata.posterior.x[:, :, :, 59:] = [[0], [1]]
    assert not is_lost(idata, model, 2000, False)
