"""Which observed variables can be predicted one step ahead, and what each of them reads."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from pymc_pmmh.analysis.observed import Observed, observed_variables
from pymc_pmmh.analysis.placement import time_axis
from pymc_pmmh.estimators.likelihood import Likelihood
from pymc_pmmh.model.latents import is_process
from pymc_pmmh.model.layout import Layout
from pymc_pmmh.process.graphs import detached
from pymc_pmmh.process.values import Values


def reading_the_past(likelihood: Likelihood) -> dict[str, Layout]:
    """By name, the data that read a lag, a running sum or a kept effect, with their process."""
    processes = likelihood.processes
    return {r.term.name: own for own in processes for r in own.rows if not r.read_the_present}


def predictable(likelihood: Likelihood) -> Iterator[Observed]:
    times = {dim for process in likelihood.processes for dim in process.time_lengths}
    rows = (rows for process in likelihood.processes for rows in process.rows)
    unplaced = {own.term.name for own in rows if np.any(own.is_timeless)}
    lagged = reading_the_past(likelihood)
    effects = (rows for own in likelihood.layouts if not own.is_process for rows in own.rows)
    timeless = {own.term.name for own in effects}
    for own in observed_variables(likelihood.structure):
        op = own.whole.owner.op
        core = own.dims[len(own.dims) - op.ndim_supp :]
        if own.name in timeless:
            reason = "it reads independent effects, which have no order in time"
        elif not own.can_be_drawn:
            reason = "give its CustomDist a `random` or a `dist`"
        elif times.intersection(core) or is_process(own.whole) or isinstance(op, pm.GARCH11):
            reason = "its times can only be drawn all together"
        elif own.name in lagged and not (
            isinstance(op, RandomVariable)
            and not any((op.ndim_supp, *op.ndims_params))
            and own.name not in unplaced
            and time_axis(likelihood, own.name, own.data.shape)
        ):
            reason = (
                "it reads a lag, a running sum or a series' own effect. Make that a named state"
            )
        else:
            yield own
            continue
        warnings.warn(f"The predictions leave out '{own.name}': {reason}.", stacklevel=3)


def read_at_the_same_time(
    likelihood: Likelihood, variables: Sequence[Observed], point: Mapping[Variable, Any]
) -> Iterator[tuple[Variable, Variable]]:
    """Each variable, with another whose value it reads before that value is known.

    The rows that change with the other's last time, and with no earlier one, tell which these are.
    """
    placeholders = likelihood.structure.placeholders
    given = {placeholders[rv]: np.asarray(value) for rv, value in point.items()}
    for reader in variables:
        for other in variables:
            if other.rv not in ancestors(reader.whole.owner.inputs, placeholders):
                continue
            if (found := time_axis(likelihood, other.name, other.data.shape)) is None:
                continue
            axis, times = found
            blank = other.rv.type()
            dist = detached(reader.rv, placeholders | {other.rv: blank})
            logp = pm.logp(dist, placeholders[reader.rv])
            is_last = (times == times.max()).reshape(-1, *[1] * (other.data.ndim - axis - 1))
            before, last, earlier = (
                Values({**given, blank: (other.data + nudge).astype(blank.dtype)})[logp]
                for nudge in (0, is_last, ~is_last)
            )
            reads_last, reads_earlier = (
                ~np.isclose(before, own, 0, 0, equal_nan=True) for own in (last, earlier)
            )
            if (reads_last & reads_earlier).any():
                raise ValueError(
                    f"'{reader.name}' reads '{other.name}' both at its own time and at others. "
                    "Put the earlier values in a `pm.Data` of their own, and read those."
                )
            if reads_last.any():
                yield reader.rv, other.rv
