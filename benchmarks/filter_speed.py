"""Nanoseconds per particle and observation time, through `compile_likelihood` and in the peers."""

import sys
from functools import partial

import models
import numpy as np
import peers
import plain
from measuring import best_seconds

from pymc_pmmh import compile_likelihood

COUNTS = (100, 1000, 10_000)


def cases():
    """Each model with its point, its length and its rivals, which are functions of the count."""
    rng = np.random.default_rng(0)
    for name, (loop, y, _, u, natural, _) in plain.WORKLOADS.items():
        rivals = {"plain": lambda n, loop=loop, y=y, u=u: partial(loop, y, u, n, rng)}
        rivals |= (
            {"pypomp": partial(peers.pomp_filter, name)}
            if name == "flu"
            else {"JAX": partial(peers.jax_filter, name)}
        )
        yield name, getattr(models, name)(y), natural(u), len(y), rivals, COUNTS
    yield "tracking", models.tracking(), {"push": 0.1, "noise": 1.0}, 750, {}, COUNTS

    point, y = (
        {"beta": 3.788, "eta": 0.5885, "rho": 0.05785},
        models.consett_data().cases.to_numpy(),
    )
    rivals = {"plain": lambda n: partial(plain.consett, y, *point.values(), n, rng)}
    yield "consett", models.consett_measles(), point, len(y), rivals, COUNTS

    point, (data, table) = {"r0": 56.8, "amplitude": 0.554, "rho": 0.488}, models.london_data()
    columns = [
        np.array(c, float)
        for c in (data.cases, data.time, table.time, table["pop"], table.birthrate)
    ]
    rivals = {
        "plain": lambda n: partial(plain.london, *columns, *point.values(), n, rng),
        "pypomp": partial(peers.pomp_filter, "london"),
    }
    yield "london", models.london_measles(), point, len(data), rivals, COUNTS[:2]


if __name__ == "__main__":
    for name, model, point, length, rivals, counts in cases():
        for n in counts * (name in (sys.argv[1:] or [name])):
            calls = {
                "ours": partial(compile_likelihood(model, num_particles=n), point, random_seed=1)
            }
            calls |= {rival: make(n) for rival, make in rivals.items()}
            repeats = 2 if name == "london" else 50 if n == 100 else 10
            cost = {
                key: best_seconds(call, repeats) / (n * length) * 1e9 for key, call in calls.items()
            }
            cells = [
                f"{key} {cost[key]:.1f} ns ({cost[key] / cost['ours']:.1f}x, log Z {call():.1f})"
                for key, call in calls.items()
            ]
            print(f"{name:10} N={n:<6}", "  ".join(cells), flush=True)
