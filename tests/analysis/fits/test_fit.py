"""Reading a fit: by label, without its warm-up, and beside a model that has been transformed."""

import cloudpickle
import numpy as np
import pymc as pm
import pytest
import xarray as xr
import zarr
from fits import Autoregression, Schools, sample
from format_1.old_models import panel
from pymc.backends.zarr import ZarrTrace
from pymc.model.transform.optimization import freeze_dims_and_data

from pymc_pmmh import MarkovProcess, plot_states, replay, resume
from pymc_pmmh.analysis.fits.fit import Fit
from pymc_pmmh.model.digests import data_checksum, model_digest

QUIET = {"cores": 1, "progressbar": False, "compute_convergence_checks": False, "random_seed": 1}
BOOTSTRAP = {"guide": None, "num_particles": 20}


@pytest.fixture(scope="module")
def towns():
    model = panel()
    return model, sample(model, 8, tune=10, **BOOTSTRAP)


def test_a_rearranged_fit_is_resumed_as_the_original(towns):
    model, idata = towns
    rearranged = idata.sel(town=["a", "b", "c"]).isel(draw=slice(None, None, -1))
    rearranged["posterior"] = (
        rearranged["posterior"].to_dataset().transpose().sortby(-idata.posterior.chain)
    )
    expected = resume(idata, 3, model=model, **QUIET)
    found = resume(rearranged, 3, model=model, **QUIET)
    xr.testing.assert_equal(found.posterior, expected.posterior)
    xr.testing.assert_equal(found.sample_stats, expected.sample_stats)


@pytest.mark.filterwarnings("ignore:Duplicate dimension")
def test_a_parameter_may_have_one_dim_twice():
    with pm.Model(coords={"k": ["b", "a"], "time": range(3)}) as model:
        p = pm.Dirichlet("p", np.ones((2, 2)), dims=("k", "k"))
        x = MarkovProcess("x", 0, lambda x: pm.Categorical.dist(p[x]), dims="time")
        pm.Normal("y", x, observed=np.ones(3), dims="time")
        idata = sample(model, 4, tune=0, **BOOTSTRAP)
        longer = resume(idata, 3, **QUIET)
        assert plot_states(longer, backend="none").viz["plot"].data_vars
    thetas = longer.sample_stats.u_theta.values.reshape(2, 7, 2, 2)
    np.testing.assert_allclose(longer.posterior.p.values, thetas)
    np.testing.assert_array_equal(longer.posterior.x[:, :4], idata.posterior.x)


def test_draws_dropped_from_the_posterior_alone_are_left_out(towns):
    model, idata = towns[0], towns[1].copy()
    idata["posterior"] = idata["posterior"].isel(draw=slice(3, 7), chain=[1])
    fit = Fit(idata, model, None)
    np.testing.assert_array_equal(fit.draws("x"), towns[1].posterior.x[1, 3:7])
    np.testing.assert_allclose(fit.draws("sigma"), fit.thetas[:, 0], rtol=1e-14)


@pytest.mark.parametrize(
    "selection, message",
    [
        ({"time": slice(3)}, "'x' lacks 1 of the model's 4 labels along 'time'"),
        ({"town": [0, 2]}, "along 'town', such as 'a'"),
        ({"town": 0}, "'x' has the dims"),
    ],
)
def test_a_fit_cut_short_is_refused(towns, selection, message):
    with pytest.raises(ValueError, match=message):
        resume(towns[1].isel(selection), 1, model=towns[0])


def test_a_killed_zarr_store_has_no_warm_up_among_its_draws(tmp_path, towns):
    model, whole = towns

    def kill(trace, draw):
        if (draw.chain, draw.draw_idx) == (1, 14):
            raise SystemExit

    options = {
        "trace": ZarrTrace(zarr.storage.LocalStore(tmp_path), draws_per_chunk=1),
        "callback": kill,
    }
    with pytest.raises(SystemExit):
        sample(model, 8, tune=10, sample_options=options, **BOOTSTRAP)
    zarr.open_array(tmp_path / "sample_stats/sampler_0__moves")[1, 15] = 1  # Killed in mid-draw.
    killed = xr.open_datatree(tmp_path, engine="zarr", consolidated=False, mask_and_scale=False)
    longer = resume(killed, 2, model=model, **QUIET)
    assert longer.posterior.sizes["draw"] == 7
    np.testing.assert_array_equal(longer.posterior.x[:, :5], whole.posterior.x[:, :5])
    with pytest.raises(ValueError, match="before the end of warm-up"):
        Fit(killed.isel(draw=slice(10)), model, None)


@pytest.mark.parametrize("backend", [None, "zarr"])
def test_dims_without_names_or_coords_are_read(backend):
    with pm.Model(coords={"kind": [1, "other"]}) as model:
        a = pm.Deterministic("a", pm.Normal("z", shape=(2, 3)), dims=("kind", None))
        pm.Normal("other", shape=3, dims="implied")
        pm.Deterministic("b", a[0], dims="implied")
    options = {"trace": backend and ZarrTrace(zarr.storage.MemoryStore())}
    idata = sample(model, 3, tune=0, latent=[], sample_options=options)
    longer = resume(idata, 2, model=model, **QUIET).posterior
    np.testing.assert_array_equal(longer.a[:, :3], idata.posterior.a)
    np.testing.assert_array_equal(longer.b, longer.a[:, :, 0])


def test_a_frozen_model_is_the_same_model(towns):
    model, idata = towns
    run = replay(idata, 0, 0, model=freeze_dims_and_data(model))
    np.testing.assert_array_equal(run.path, idata.posterior.x[0, 0])


def varied(gain=0.5, scale=2.0, shift=0.0, max_dt=0.5, step=pm.Normal.dist):
    with pm.Model(coords={"time": range(5), "site": range(3)}) as model:
        u = pm.Data("u", np.sin(np.pi * np.arange(5) / 2) + shift, dims="time")
        sites = pm.ZeroSumNormal("sites", dims="site")
        sigma = pm.Truncated("sigma", pm.Normal.dist(1, pm.Data("scale", scale)), lower=0)
        drift = pm.Deterministic(
            "drift", pm.GaussianRandomWalk("w", init_dist=step(0, 1), dims="time")[0]
        )
        x = MarkovProcess(
            "x", 0.0, lambda x, dt, index: step(gain * x + u[index] + drift * dt, sigma),
            dims="time", max_dt=max_dt,
        )  # fmt: skip
        y = np.ma.masked_equal(np.arange(15).reshape(5, 3), 4)
        pm.Poisson("y", pm.math.exp(x[:, None] + sites), observed=y, dims=("time", "site"))
        pm.Potential("penalty", -sigma)
    return model


def test_digests_tell_models_apart_but_not_their_copies():
    def digests(model):
        return data_checksum(model), model_digest(model)

    model = varied()
    data, graph = digests(model)
    pickled = cloudpickle.loads(cloudpickle.dumps(model))
    for same in (model.copy(), pickled, freeze_dims_and_data(model), varied(shift=2e-16)):
        assert digests(same) == (data, graph)
    for change in ({"gain": 0.501}, {"max_dt": 0.25}, {"step": pm.Laplace.dist}):
        assert data_checksum(other := varied(**change)) == data
        assert model_digest(other) != graph
    for change in ({"scale": 2.001}, {"shift": 1e-4}):
        assert data_checksum(varied(**change)) != data


def test_a_fit_says_what_made_it(tmp_path):
    model = Schools(4).model()
    sample(model, 3, tune=0, latent=[model["z"]], **BOOTSTRAP).to_netcdf(tmp_path / "fit.nc")
    idata = xr.load_datatree(tmp_path / "fit.nc")
    assert f"pymc {pm.__version__}" in idata.sample_stats.made_by[0, 0].item()
    np.testing.assert_array_equal(replay(idata, 1, 2, model=model).path, idata.posterior.z[1, 2])
    idata.sample_stats.format[:] += 1
    with pytest.raises(ValueError, match=r"later format.*made by pymc_pmmh.*upgrade"):
        replay(idata, 1, 2, model=Autoregression().model())
