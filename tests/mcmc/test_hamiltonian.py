"""Hamiltonian proposals leave the posterior exact, however wrong their surrogate is."""

from copy import copy
from functools import cache
from unittest.mock import Mock, patch

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from fits import assert_marginal, assert_mean
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pymc_pmmh import MarkovProcess, stored_proposals
from pymc_pmmh.estimators.differences import by_differences
from pymc_pmmh.estimators.likelihood import Likelihood
from pymc_pmmh.mcmc.hamiltonian import Hamiltonian
from pymc_pmmh.mcmc.moves import Sampler, Target
from pymc_pmmh.mcmc.residual import Residual
from pymc_pmmh.mcmc.surrogate import Surrogate, evaluate, flat
from pymc_pmmh.mcmc.trajectories import (
    Leapfrog,
    differentiate_features,
    standard_density,
    standardise,
    surrogate_posterior,
)
from pymc_pmmh.model.cut import narrowest_cut
from pymc_pmmh.process.values import Values
from pymc_pmmh.warmup.start import first_state

SIZE = 11
Y = np.linspace(-2, 2, SIZE)
"""Each is observed with an sd of 1 under a standard prior, so the posterior is N(y / 2, 1 / 2)."""


def noisy(point, rng):
    return -((point["a"] - Y) ** 2).sum() / 2 + 0.5 * rng.normal() - 0.5**2 / 2


def new_target():
    with pm.Model() as model:
        pm.Normal("a", shape=SIZE)
    return Target(Likelihood(model, None, "auto", noisy))


def quadratic(shift=0.0, precision=1.0):
    surrogate = flat(SIZE)
    surrogate.linear[0], surrogate.curvature[0] = precision * (Y + shift), precision * np.eye(SIZE)
    return surrogate


@pytest.mark.parametrize("fault", ["shifted", "narrow", "false gradient"])
def test_the_posterior_is_exact_under_a_wrong_surrogate(fault, monkeypatch):
    if fault == "false gradient":
        grad = pt.grad
        monkeypatch.setattr(pt, "grad", lambda *a, **k: [0.8 * g + 0.25 for g in grad(*a, **k)])
    surrogate = quadratic(0.5 * (fault == "shifted"), 1 + 0.35 * (fault == "narrow"))
    target = new_target()
    proposal = Hamiltonian(target.force, surrogate, Leapfrog(0.7 * np.eye(SIZE), 0.6, 1.5), 2)
    white = (chain_of(target, proposal, 15_000) - Y / 2) * np.sqrt(2)
    assert_mean(white, 0, 0.05)
    assert_mean(white.mean(axis=2), 0, 0.025)
    assert_mean((white**2).mean(axis=2), 1, 0.02)


@cache
def smooth_target():
    """The same posterior, through effects that are integrated out."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("z", pm.Normal("a", shape=SIZE), 0.6), 0.8, observed=Y)
    return Target(Likelihood(model, ["z"], "auto"))


def chain_of(target, proposal, count):
    rng, draws = np.random.default_rng(1), []
    state = first_state(target.likelihood, target.parameters.default_position, None, rng)
    for number in range(count):
        [outcome] = target.sweep(state, Sampler((proposal,), 1, False), number, rng)
        draws.append((state := outcome.state).estimate.theta)
    return np.array([draws])


@pytest.mark.parametrize("fault", ["shifted", "narrow", "false gradient"])
def test_the_posterior_is_exact_under_kicks_and_a_wrong_surrogate(fault):
    force = smooth_target().force
    residual = Residual(force, np.zeros(SIZE))
    if fault == "false gradient":  # This force is the gradient of nothing.
        true = residual.evaluate
        residual.evaluate = lambda t: (0, true(t)[1] + 0.2 + 0.3 * np.roll(t.position - Y / 2, 1))
    surrogate = quadratic(1.5 * (fault == "shifted"), 1 + 2 * (fault == "narrow"))
    leapfrog = Leapfrog(0.7 * np.eye(SIZE), 0.5, 1.5, 0.8)
    proposal = Hamiltonian(force, surrogate, leapfrog, 1, 1.0, residual)
    white = (chain_of(smooth_target(), proposal, 5000) - Y / 2) * np.sqrt(2)
    assert_mean(white, 0, 0.06)
    assert_mean(white.mean(axis=2), 0, 0.025)
    assert_mean((white**2).mean(axis=2), 1, 0.025)


def test_an_interrupt_during_a_kick_is_raised():
    force = smooth_target().force
    residual = Residual(force, np.zeros(SIZE))
    residual.evaluate = Mock(side_effect=KeyboardInterrupt)
    proposal = Hamiltonian(
        force, quadratic(), Leapfrog(np.eye(SIZE), 0.5, 1.5, 0.5), 1, 1, residual
    )
    with pytest.raises(KeyboardInterrupt):
        proposal.propose(Y, np.random.default_rng(0))


@pytest.fixture(scope="module")
def hierarchies():
    """Effects of each kind, a table, and rows of data that read no latent value."""
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        sd, mean = pm.LogNormal("sd"), pm.Normal("mean")
        walk = pm.GaussianRandomWalk("w", mean, sd, init_dist=pm.Normal.dist(), shape=(2, 4))
        effects = (
            walk.ravel()[np.arange(40) % 8] + pm.ZeroSumNormal("s", sd, shape=5)[np.arange(40) % 5]
            + rng.normal(size=(40, 9)) @ pm.Laplace("b", mean, sd, shape=9)
        )  # fmt: skip
        x = MarkovProcess("x", pm.Normal.dist(), lambda x: pm.Normal.dist(x / 2, 0.4), shape=40)
        seen = pt.switch(np.arange(40) > 3, x, 0)
        pm.Normal("y", effects + seen, pm.LogNormal("noise"), observed=rng.normal(size=40))
    target = Target(Likelihood(model, None, "auto"))
    surrogate = flat(count := len(target.force.warps))
    surrogate.linear[0], surrogate.curvature[0] = rng.normal(size=count), np.eye(count) + 0.2
    return (
        target,
        surrogate_posterior(target.force, surrogate),
        rng.normal(0, 0.5, target.force.size),
    )


def test_standard_coordinates_have_an_inverse_and_the_right_jacobian(hierarchies):
    target, t, x = hierarchies
    assert target.force.is_standard.sum() == 8 + 4 + 9
    jacobian, back = np.empty((len(x), len(t.point))), np.empty(len(x))
    at_once, found = np.empty((len(x), len(t.features))), np.empty(len(t.point))
    differentiate_features(t, x, target.force.images, found, at_once)
    differentiate_features(t, x, np.full(len(x), -1), found, jacobian)
    np.testing.assert_allclose(at_once, jacobian[:, : len(t.features)], atol=1e-6)
    standard_density(t, x)
    position_slopes = jacobian[:, len(t.features) : -1]
    assert np.linalg.slogdet(position_slopes)[1] == pytest.approx(t.point[-1], abs=1e-5)
    standardise(t, t.position.copy(), back)
    np.testing.assert_allclose(back, x, atol=1e-10)


@pytest.mark.parametrize("route", ["adjoints", "differences"])
def test_the_residual_completes_the_exact_log_posterior_and_its_gradient(hierarchies, route):
    target, t, x = hierarchies
    likelihood, [estimator] = target.likelihood, target.likelihood.estimators

    def exact(x):
        standard_density(t, x)
        log_prior, _, theta = target.parameters.constrain(t.position)
        estimate = likelihood.estimate(theta, np.zeros(1, int), likelihood.guided_at(theta, 1))
        return log_prior + t.point[-1] + estimate.log_z

    slopes = [(exact(x + step) - exact(x - step)) / 2e-5 for step in 1e-5 * np.eye(len(x))]
    force = copy(target.force)
    if route == "differences":
        del force.gradients
        with patch.object(estimator, "derivatives", None):
            assert force.gradients[0][0].cost == by_differences(estimator).cost
    expected = exact(x)
    level, gradient = Residual(force, np.ones(target.parameters.size)).evaluate(t)
    assert level == pytest.approx(expected, abs=1e-6)
    np.testing.assert_allclose(gradient + t.result[1:], slopes, atol=2e-3)


@pytest.mark.parametrize("centred", [True, False])
def test_hierarchical_effects_are_exact_in_standard_units_that_are_wrong(centred):
    with pm.Model() as model:
        sd = pm.LogNormal("sd", 0, 0.6)
        effects = pm.Normal("a", 0, sd if centred else 1, shape=SIZE) * (1 if centred else sd)
        pm.Normal("y", pm.Normal("z", effects, 0.6), 0.8, observed=Y)
    target = Target(Likelihood(model, ["z"], "auto"))
    assert target.force.is_standard.tolist() == [True] * SIZE + [False]
    proposal = Hamiltonian(target.force, quadratic(0.2, 1.2), Leapfrog(np.eye(SIZE + 1), 0.3, 1.5))
    draws = chain_of(target, proposal, 10_000)[..., -1]
    grid = np.linspace(0.01, 5, 1000)
    weights = stats.norm.pdf(Y[:, None], 0, np.hypot(grid, 1)).prod(axis=0) * stats.lognorm.pdf(
        grid, 0.6
    )
    assert_marginal(draws, grid, weights / weights.sum())


def random_surrogate(rng, size):
    like = flat(size, monomials=12)
    arrays = Surrogate(*(0.3 * rng.normal(size=array.shape) for array in like))
    return arrays._replace(
        curvature=arrays.curvature + arrays.curvature.swapaxes(1, 2),
        factors=rng.integers(size + 1, size=(12, 4)).astype(np.uint32),
        scale=1 + arrays.scale,
        bounds=np.array([-0.2, 0.2, 1.0]),
    )


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 2**32), st.integers(1, 9))
def test_the_gradient_of_a_surrogate_is_that_of_its_values(seed, size):
    rng = np.random.default_rng(seed)
    surrogate, x = random_surrogate(rng, size), rng.normal(size=size)
    gradient, work = np.zeros(size), np.zeros((5, size + 1))
    up, down = (
        np.array([evaluate(surrogate, x + h, gradient, work) for h in sign * 1e-6 * np.eye(size)])
        for sign in (1, -1)
    )
    evaluate(surrogate, x, gradient, work)
    np.testing.assert_allclose(gradient, (up - down) / 2e-6, atol=1e-5, rtol=1e-5)


def test_a_proposal_is_rebuilt_from_its_pieces_in_any_order_but_only_from_all():
    target, rng = smooth_target(), np.random.default_rng(0)
    leapfrog = Leapfrog(rng.normal(size=(SIZE, SIZE)) / SIZE, 0.1, 0.5, 0.2)
    residual = Residual(target.force, np.ones(SIZE))
    proposal = Hamiltonian(target.force, random_surrogate(rng, SIZE), leapfrog, 2, 1.0, residual)
    pieces = stored_proposals.to_pieces(stored_proposals.pack((proposal,)), False, SIZE)
    earlier = stored_proposals.to_pieces(rng.normal(size=900), False, SIZE)
    numbers = stored_proposals.from_pieces(np.vstack([earlier, pieces[::-1]]))
    [rebuilt] = stored_proposals.unpack(numbers, target)
    first, second = (own.propose(Y, np.random.default_rng(1)) for own in (proposal, rebuilt))
    assert (first[0] == second[0]).all() and (first[0] != Y).all() and first[1] == second[1]
    assert not stored_proposals.unpack(stored_proposals.from_pieces(pieces[1:]), target)


def test_the_features_are_the_fewest_numbers_that_the_random_part_reads():
    raw, local, x = (pt.tensor(name, shape=(5,)) for name in ("raw", "local", "x"))
    tau, sd = pt.scalar("tau"), pt.scalar("sd")
    coefficients = raw * local * tau
    graph = (np.ones((40, 5)) @ coefficients + x.sum()) / pt.exp(sd)
    trial = Values({v: np.ones(v.type.shape) for v in (raw, local, tau, sd, x)})
    cut = narrowest_cut([graph], [raw, local, tau, sd], [x], trial)
    values = {raw: np.arange(5.0), local: np.full(5, 2.0), tau: 3.0, sd: 7.0}
    found = np.concatenate([v.eval(values, on_unused_input="ignore") for v in cut], axis=None)
    assert sorted(found) == [0, 6, 7, 12, 18, 24]


@pytest.mark.parametrize("obstacle", ["no gradient", "few"])
def test_other_models_keep_the_proposal_that_is_fitted_to_draws(obstacle):
    with pm.Model() as model:
        a = pm.Normal("a", shape=SIZE - (obstacle == "few"))
        if obstacle == "no gradient":
            pm.Potential("tail", pt.log(pt.iv(pt.exp(a[0]), 2.0)))
        x = MarkovProcess("x", pm.Normal.dist(), lambda x: pm.Normal.dist(x + a.sum()), shape=3)
        pm.Normal("y", x, observed=np.zeros(3))
    assert Target(Likelihood(model)).force is None
