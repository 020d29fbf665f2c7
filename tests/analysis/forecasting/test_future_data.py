"""Future rows that are lacking, ignored or at odds with the past. Nothing here needs a fit."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_pmmh import MarkovProcess
from pymc_pmmh.analysis.forecasting.future_data import FutureData
from pymc_pmmh.analysis.forecasting.future_model import FutureModel
from pymc_pmmh.model.structure import Structure

U, KNOTS = {"u": [50, 60]}, np.arange(5.0)


def carry(data, step=lambda m, x, t, i: 0, mean=lambda m, x: 0, noise=pm.Normal.dist):
    """Two more times for a walk, whose `step` and `mean` may read the data of the model `m`."""
    with pm.Model(coords={"time": range(5)}) as m:
        pm.Data("u", [1.0, 4.0, 2.0, 8.0, 5.0], dims="time")
        pm.Data("v", [3, 1, 4, 1, 5])
        pm.Data("knots", KNOTS)
        pm.Data("lookup", np.arange(9.0))
        pm.Normal("b")
        x = MarkovProcess("x", 0.0, lambda x, t, index: noise(step(m, x, t, index)), dims="time")
        pm.Normal("y", x + mean(m, x), observed=np.zeros(5), dims="time")
    structure = Structure(m, None, {})
    [latent] = structure.parts[0][0].latents
    draws = {m.b: np.array([0.0, -1.0]), x: np.arange(10.0).reshape(2, 5)}
    future = FutureData(FutureModel(structure, [(latent, np.array([[5.0, 6]]))], draws))
    return future.carried(future.read(data, {}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": lambda m, x: m.b * m.u[::-1]}, "'u' would change the past of 'y'"),
        ({"mean": lambda m, x: pt.sort(-m.u)}, "'u' would change the past of 'y'"),
        ({"mean": lambda m, x: m.u + x[::-1]}, "would change the past of 'y'"),
        ({"mean": lambda m, x: m.u + pt.linspace(0, 1, x.shape[0])}, "change the past of 'y'"),
        ({"step": lambda m, x, t, i: m.u[-i]}, "'u' would change the past of the transition"),
        ({"step": lambda m, x, t, i: (x * m.u).sum()}, "'u' would change the past"),
        ({"step": lambda m, x, t, i: pt.where(x < 0, m.u[::-1][i], 0)}, "'u' would change"),
        ({"step": lambda m, x, t, i: pt.interp(t + 1, KNOTS, m.u)}, "'u' at 6, .* end at 4"),
        ({"step": lambda m, x, t, i: pt.interp(t, m.knots, m.v)}, "'v' at 5, .* end at 4"),
        ({"mean": lambda m, x: pt.interp(pt.arange(x.shape[0]), KNOTS, m.u)}, "'u' at 6"),
        ({}, "Nothing .* reads the future rows of 'u'"),
        ({"mean": lambda m, x: m.u.mean()}, "Nothing .* reads the future rows of 'u'"),
        ({"step": lambda m, x, t, i: m.u[i % 5]}, "Nothing .* reads the future rows of 'u'"),
        ({"step": lambda m, x, t, i: m.u[i] + m.v[i] + m.lookup[i]}, "`data`: 2 of 'v'.$"),
        ({"mean": lambda m, x: m.u + m.v + m.knots}, "`data`: 2 of 'v' and 2 of 'knots'.$"),
    ],
)
def test_a_wrong_forecast_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        carry(U, **options)


@pytest.mark.parametrize(
    ("rows", "message"), [([1], "2 of 'v'"), ([3, 1, 4, 1, 5, 9, 2], "'v' must have 2 rows")]
)
def test_data_without_dims_must_have_the_future_rows_only(rows, message):
    with pytest.raises(ValueError, match=message):
        carry({"v": rows}, lambda m, x, t, i: m.v[i])


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (U, {"step": lambda m, x, t, i: m.u[i - 1]}),
        ({"v": [0, 0]}, {"step": lambda m, x, t, i: pt.where(m.v[i] > 9, x, 0)}),
        ({}, {"step": lambda m, x, t, i: pt.where(i < 5, m.u[i], 0)}),
        ({}, {"step": lambda m, x, t, i: m.v[i % 5] + m.lookup[i]}),
        ({}, {"mean": lambda m, x: pt.arange(pt.ceil(x.shape[0] / 2)).repeat(2)[: x.shape[0]]}),
        ({}, {"step": lambda m, x, t, i: pt.interp(x, m.knots, m.v)}),
        ({}, {"step": lambda m, x, t, i: pt.interp(t, KNOTS, m.b * KNOTS)}),
        (U, {"step": lambda m, x, t, i: pt.interp(m.u[i], m.knots, m.v)}),
        ({"u": [5, 5], "knots": [5, 6]}, {"step": lambda m, x, t, i: pt.interp(t, m.knots, m.u)}),
        (U, {"mean": lambda m, x: pt.zeros(x.shape)[1:].set(m.u[:-1]) - m.u.mean()}),
        (
            U,
            {
                "step": lambda m, x, t, i: m.u[i],
                "noise": lambda mu: pm.Truncated.dist(pm.Laplace.dist(mu, 1), 0),
            },
        ),
    ],
    ids=[
        "lag",
        "zeros",
        "guarded",
        "tables",
        "pairs",
        "of state",
        "ramp",
        "of data",
        "level",
        "shifted",
        "nested",
    ],
)
def test_what_is_right_is_carried(data, options):
    assert list(carry(data, **options).rows) == ["y"]
