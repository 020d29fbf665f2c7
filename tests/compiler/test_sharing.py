"""Like streams of data share one kernel, and give the likelihood that they would without that."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from pymc_pmmh import MarkovProcess, compile_likelihood
from pymc_pmmh.compiler import codegen, sharing
from pymc_pmmh.compiler.expressions import constant, load
from pymc_pmmh.compiler.sharing import made_alike

TIMES, STREAMS = 3, 6
LOADINGS = np.linspace(0.3, 0.8, STREAMS)
POINT = {"level": np.linspace(-0.5, 1, STREAMS)}
COUNTS = np.arange(TIMES * STREAMS).reshape(STREAMS, TIMES) % 5 + 2
KEPT = [np.arange(TIMES)[i % 2 :] for i in range(STREAMS)]  # The streams differ in length.


def streams(init, step, observe):
    with pm.Model() as model:
        level = pm.Normal("level", shape=STREAMS)
        x = MarkovProcess("x", init, step, shape=TIMES)
        for i, kept in enumerate(KEPT):
            observe(f"y{i}", level[i] + LOADINGS[i] * x[kept], observed=COUNTS[i, kept])
    return model


def poisson(name, log_rate, observed):
    pm.Poisson(name, pt.exp(log_rate), observed=observed)


def log_density_of_counts(path):
    rates = np.exp(POINT["level"][:, None] + LOADINGS[:, None] * path)
    return sum(stats.poisson.logpmf(COUNTS, rates)[i, kept].sum() for i, kept in enumerate(KEPT))


@pytest.fixture
def sources(monkeypatch):
    """Those of the kernels that are asked for."""
    found, compile_source = set(), codegen.compile_source
    monkeypatch.setattr(codegen, "compile_source", lambda s: found.add(s) or compile_source(s))
    return found


def test_particles(sources):
    loglik = compile_likelihood(streams(0.5, lambda x: 2 * x, poisson), num_particles=4, guide=None)
    assert loglik(POINT) == pytest.approx(log_density_of_counts(np.array([0.5, 1, 2])), abs=1e-10)
    assert len(sources) < STREAMS


def test_the_forward_algorithm(sources):
    model = streams(pm.Bernoulli.dist(0.5), lambda x: pm.Bernoulli.dist(0.5), poisson)
    paths = map(np.array, np.ndindex((2,) * TIMES))
    expected = np.log(np.mean([np.exp(log_density_of_counts(path)) for path in paths]))
    assert compile_likelihood(model, guide="auto")(POINT) == pytest.approx(expected, abs=1e-10)
    assert len(sources) < STREAMS + 2  # It has two kernels for each form.


def test_the_kalman_filter(sources):
    model = streams(pm.Normal.dist(), lambda x: pm.Normal.dist(), pm.Normal)
    stream, time = np.array([(i, t) for i, kept in enumerate(KEPT) for t in kept]).T
    design = LOADINGS[stream, None] * np.eye(TIMES)[time]
    law = stats.multivariate_normal(POINT["level"][stream], design @ design.T + np.eye(len(time)))
    expected = law.logpdf(COUNTS[stream, time])
    assert compile_likelihood(model, guide="auto")(POINT) == pytest.approx(expected, abs=1e-10)
    assert len(sources) < STREAMS


def test_only_several_like_kernels_with_columns_are_changed():
    def changed(kernels):
        return [
            new[0].key != old[0].key for new, old in zip(made_alike(kernels), kernels, strict=True)
        ]

    count, x, data = sharing.SEVERAL, load("frame", 0), constant([1, 2])
    like = [{0: x * (i + 2) + data} for i in range(count)]
    unlike = [{0: x * 9 - data}, {0: x * 9 + data, 1: x}]
    assert changed([*like, *unlike]) == [True] * count + [False] * 2
    assert not any(changed([*like[1:], *unlike]))
    assert not any(changed([{0: x * (i + 2)} for i in range(count)]))
