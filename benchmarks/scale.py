"""Start-up, how time and memory grow with the job, and the time of each function on a fit."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import models
import numpy as np
import pymc as pm
from measuring import best_seconds, compile_for, fit, timed

import pymc_pmmh
from pymc_pmmh.estimators.likelihood import Likelihood

POINT = {"mu": -1.0, "rho_unit": 0.985, "sigma": 0.18}
SCRIPT = """
import time
start = time.perf_counter()
import pymc as pm, models, pymc_pmmh, wide

def stop(trace=None, draw=None):
    print(time.perf_counter() - start)
    raise SystemExit

with {model}:
    {call}
stop()
"""
VOLATILITY = "models.volatility(models.simulated_returns())"
FIRST_DRAW = "pm.sample(step=pymc_pmmh.PMMH(), chains=1, callback=stop, quiet=True)"
PRIOR = "pm.sample_prior_predictive(100)"
STARTS = {
    "the first draw of volatility": (VOLATILITY, FIRST_DRAW),
    "the first draw of regression": ("wide.regression()[0]", FIRST_DRAW),
    "the prior predictive of volatility": (VOLATILITY, PRIOR),
    "the prior predictive of influenza": ("models.flu()", PRIOR),
}


def start_up():
    for name, (model, call) in STARTS.items():
        command = [sys.executable, "-c", SCRIPT.format(model=model, call=call)]
        with tempfile.TemporaryDirectory() as cache:
            flags = {"NUMBA_CACHE_DIR": cache, "PYTENSOR_FLAGS": f"base_compiledir={cache}"}
            options = {"env": os.environ | flags, "cwd": Path(__file__).parent}
            cold, warm = (float(subprocess.check_output(command, **options)) for _ in range(2))
        print(f"import to {name}: {cold:.1f} s of wall time cold, {warm:.1f} s warm", flush=True)


def panel(units, length, own=False):
    """Each series has five parameters of its own, or all share them."""
    rng, shape = np.random.default_rng(0), (units if own else 1,)
    x, y = np.zeros(units), []
    for t in range(length):
        x = 0.7 * x + 0.5 * rng.normal(size=units)
        y.append(rng.poisson(np.exp(2 + x + 0.5 * np.sin(t / 3) + 0.2 * np.cos(t / 3))))
    with pm.Model(coords={"town": range(units), "time": range(length)}) as model:
        level, sine, cosine = (
            pm.Normal(name, 0, 3, shape=shape)[:, None] for name in ("level", "sine", "cosine")
        )
        rho, sigma, t = (
            pm.Beta("rho", 3, 2, shape=shape),
            pm.HalfNormal("sigma", shape=shape),
            np.arange(length),
        )
        x = pymc_pmmh.MarkovProcess(
            "x",
            pm.Normal.dist(),
            lambda x, unit: pm.Normal.dist(rho[unit % shape[0]] * x, sigma[unit % shape[0]]),
            panel="town",
            dims=("town", "time"),
        )
        pm.Poisson(
            "y",
            pm.math.exp(level + x + sine * np.sin(t / 3) + cosine * np.cos(t / 3)),
            observed=np.transpose(y),
        )
    return model


def growth():
    point = {"level": [2], "sine": [0.5], "cosine": [0.2], "rho": [0.7], "sigma": [0.5]}

    def seconds(particles=1000, length=500, units=10):
        loglik = pymc_pmmh.compile_likelihood(panel(units, length), num_particles=particles)
        return best_seconds(lambda: loglik(point, random_seed=1), 2)

    usual = seconds()
    for name, size in {"particles": 10_000, "length": 5000, "units": 100}.items():
        print(f"10x the {name}: {seconds(**{name: size}) / usual:.1f}x the time", flush=True)

    likelihood = Likelihood(models.volatility(models.simulated_returns(20_000)))
    arguments = likelihood.parameters.from_point(POINT), np.array([1]), likelihood.plain(10_000)
    likelihood.paths(likelihood.estimate(*arguments[:2], likelihood.plain(100)))
    run, estimate = timed(lambda: likelihood.estimate(*arguments))
    tracemalloc.start()
    trace, _ = timed(lambda: likelihood.paths(estimate))
    print(
        f"tracing 20,000 times of 10,000 particles: "
        f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB, {trace / run:.1f} runs",
        flush=True,
    )
    tracemalloc.stop()


def towns():
    for units in (1, 20):
        result = fit(
            panel(units, 50, own=True),
            sample_options={"chains": 2, "draws": 500, "compute_convergence_checks": False},
        )
        moves = float(result.idata.sample_stats.moves.sum())
        print(
            f"{units:2} towns of 5 parameters: smallest ESS {result.ess:.0f}, "
            f"{result.ess / moves:.3f} a sweep, {result.seconds:.0f} s",
            flush=True,
        )


def functions_on_volatility(length):
    compile_for(model := models.volatility(models.simulated_returns(length)))
    result, quiet = fit(model), {"model": model, "progressbar": False, "random_seed": 1}
    idata = result.idata
    pymc_pmmh.forecast(idata, 1, **quiet)
    pymc_pmmh.plot_states(idata, model=model)
    calls = {
        pymc_pmmh.evidence: ((), quiet),
        pymc_pmmh.lfo: ((length // 2,), quiet),
        pymc_pmmh.forecast: ((20,), quiet),
        pymc_pmmh.diagnose: ((), quiet),
        pymc_pmmh.replay: ((0, 0), {"model": model}),
        pymc_pmmh.plot_states: ((), {"model": model}),
        pymc_pmmh.plot_estimator: ((), quiet),
        pymc_pmmh.resume: ((1000,), quiet | {"cores": 1}),
    }
    print(f"volatility of {length} times: a fit takes {result.seconds:.1f} s")
    for function, (args, options) in calls.items():
        seconds, answer = timed(partial(function, idata, *args, **options))
        note = f"(standard error {answer.se:.3f})" if function is pymc_pmmh.evidence else ""
        print(f"  {function.__name__:15} {seconds / result.seconds:.2f} fits", note, flush=True)


def functions():
    functions_on_volatility(100)
    functions_on_volatility(750)
    result = fit(model := models.cbpp(), latent=["z"])
    compute = partial(pymc_pmmh.compute_group_log_likelihood, latent=["z"], progressbar=False)
    seconds, _ = timed(lambda: compute(result.idata, model=model))
    print(f"compute_group_log_likelihood on cbpp: {seconds / result.seconds:.2f} fits")


if __name__ == "__main__":
    for part in (start_up, growth, towns, functions):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
