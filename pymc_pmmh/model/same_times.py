"""Processes that are read together move in step, so each position must be one time in all."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pymc as pm

from pymc_pmmh.model.latents import Latent
from pymc_pmmh.model.names import dims_in_fit
from pymc_pmmh.model.observations import Term
from pymc_pmmh.process.holes import warn_of_holes
from pymc_pmmh.process.op import MarkovProcessRV
from pymc_pmmh.process.schedule import check_labels
from pymc_pmmh.process.values import Values


def check_same_times(
    model: pm.Model, processes: Sequence[Latent], terms: Sequence[Term], trial: Values
) -> None:
    coords, clocks = model.coords, []
    for latent in processes:
        rv, process = next(iter(latent.cells)), latent.dynamics
        dim = dims_in_fit(model, rv.name, rv.ndim)[latent.time_axes[0]]
        check_labels(process.name, dim, coords, process.has_times)
        if not (is_ours := isinstance(rv.owner.op, MarkovProcessRV)):
            warn_of_holes(rv.name, dim, coords.get(dim), takes_times=False)
        clocks.append((process, dim, is_ours))
    for (a, dim_a, a_is_ours), (b, dim_b, b_is_ours) in combinations(clocks, 2):
        labels_a, labels_b = coords.get(dim_a), coords.get(dim_b)
        share_labels = dim_a == dim_b or (labels_a is not None and labels_a == labels_b)
        if share_labels and not (a_is_ours and b_is_ours):
            continue  # PyMC's time series have no times, and take those of their dim.
        times_a, times_b = trial[a.times], trial[b.times]
        if len(times_a) != len(times_b):  # Compare each series with the other's first.
            times_b = np.broadcast_to(times_b[:1], (len(times_a), times_b.shape[1]))
        same = times_a.shape == times_b.shape and np.allclose(
            times_a, times_b, rtol=1e-14, atol=0, equal_nan=True
        )
        labels_clash = labels_a and labels_b and not share_labels
        if not same or (labels_clash and not (a.has_times and b.has_times)):
            raise ValueError(
                f"'{a.name}' and '{b.name}' are read together by {[t.name for t in terms]}, "
                "but their times or time coordinates differ. Give them the same `times` and "
                "the same time dim, with every time at which either is needed."
            )
