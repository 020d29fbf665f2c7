"""What differs between versions of PyMC. CI also runs this with the oldest."""

import numpy as np
import pymc as pm
import pytest
from fits import sample

from pymc_pmmh import PMMH


def with_effects_that_have_no_logp():
    def effect(scale, size):
        return pm.Normal.dist(0, scale, size=size) + pm.Normal.dist(0, 1, size=size)

    with pm.Model() as model:
        z = pm.CustomDist("z", pm.HalfNormal("scale"), dist=effect, shape=3)
        pm.Normal("y", z, observed=[0.5, -1.0, 2.0])
    return model


def test_a_model_whose_logp_cannot_be_built_is_sampled():
    model = with_effects_that_have_no_logp()
    with pytest.raises((NotImplementedError, RuntimeError)):
        model.logp()
    idata = sample(model, 5, chains=1, tune=5, latent=["z"], num_particles=8, guide=None)
    assert np.isfinite(idata.sample_stats.log_z_hat).all()


def test_pymc_still_refuses_a_step_that_was_made_for_another_model():
    step = PMMH(latent=["z"], model=with_effects_that_have_no_logp())
    with pytest.raises(ValueError, match="not a value variable in the model"):
        pm.sample(step=step, model=with_effects_that_have_no_logp(), progressbar=False)
