"""Refusals of size under a cap on memory and time, and a real Ctrl-C, each in its own process."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and POSIX signals")

PRELUDE = """
import os, resource, signal, threading, time
import numpy as np
import pymc as pm
from pymc_pmmh import PMMH, MarkovProcess, compile_likelihood, replay

QUIET = dict(chains=1, progressbar=False, compute_convergence_checks=False, random_seed=1)

def walk(length, **options):
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma")
        x = MarkovProcess("x", 0.0, lambda x: pm.Normal.dist(x, sigma), shape=length, **options)
        pm.Normal("y", x, observed=np.zeros(length))
    return model
"""

REFUSALS = """
def state(size):
    with pm.Model() as model:
        MarkovProcess("x", np.ones(size), lambda x: x, shape=(2, size))
    return model

def dense(size):
    weights = np.random.default_rng(0).normal(size=(size, size))
    with pm.Model() as model:
        MarkovProcess("x", pm.Normal.dist(shape=size), lambda x: weights @ x, shape=(2, size))
    return model

def parameters(size):
    with walk(3) as model:
        pm.Normal("z", shape=size)
    return model

with walk(300) as long:
    fit = pm.sample(1, tune=0, step=PMMH(num_particles=4, guide=None), **QUIET)
fit.sample_stats.u_tuning.values[..., 0] = 10**7
wide = compile_likelihood(state(20), num_particles=10**7)

with open("/proc/self/statm") as sizes:
    cap = int(sizes.read().split()[0]) * resource.getpagesize() + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))

for name, call in {
    "particles": lambda: PMMH(num_particles=10**12, model=long),
    "moves": lambda: PMMH(moves_per_draw=10**12, model=long),
    "frame": lambda: wide({}),
    "run": lambda: compile_likelihood(long, num_particles=10**7).run({"sigma": 1.0}),
    "replay": lambda: replay(fit, 0, 0, model=long),
    "substeps": lambda: compile_likelihood(walk(2, max_dt=1e-12)),
    "state": lambda: compile_likelihood(state(10**5)),
    "operations": lambda: compile_likelihood(dense(1500)),
    "parameters": lambda: compile_likelihood(parameters(10**6)),
}.items():
    start = time.process_time()
    try:
        call()
    except ValueError as error:
        assert "limit" in str(error), (name, error)
    else:
        raise AssertionError(f"{name} was not refused")
    assert time.process_time() - start < 15, name
"""

INTERRUPT = """
signal.signal(signal.SIGINT, signal.default_int_handler)
sent = []

def interrupt():
    sent.append(time.process_time())
    os.kill(os.getpid(), signal.SIGINT)

def after_three_draws(trace, draw):
    if draw.draw_idx == 2:
        threading.Timer(0.05, interrupt).start()

with walk(1000):
    step = PMMH(num_particles=5000, guide=None, moves_per_draw=5)
    fit = pm.sample(1000, tune=0, step=step, callback=after_three_draws, **QUIET)
assert time.process_time() - sent[0] < 2
assert 3 <= fit.posterior.sizes["draw"] < 10
"""


def run(script):
    subprocess.run([sys.executable, "-c", PRELUDE + script], check=True, timeout=300)


def test_sizes_are_refused_before_they_take_memory_or_time():
    run(REFUSALS)


def test_a_signal_stops_a_long_run_and_keeps_its_draws():
    run(INTERRUPT)
