"""`gillespie`: reading the events of a jump process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs

from pymc_pmmh.numerics.pytensor_internals import serial_number
from pymc_pmmh.process.graphs import draws_in, substitute
from pymc_pmmh.process.jumps import jump
from pymc_pmmh.process.tracing import States, as_state, call_with_clock
from pymc_pmmh.process.values import Values, shape_of

type Parts = dict[str | None, Variable]
"""States, or changes to them, by name. An unnamed state is under None."""

LABEL = "`events` of `gillespie`"


class _Named(dict):
    """A dict of states, which can also be read as `x.S`."""

    def __init__(self, states: Parts) -> None:
        super().__init__(states)
        self.__dict__ = self


def gillespie(
    x: Any, dt: Any, events: Callable[[Any], Sequence[tuple[Any, Any]]], *, max_events: int = 10**6
) -> Any:
    """The state of a jump process after `dt`, simulated exactly (Gillespie, 1977).

    Parameters
    ----------
    x
        The state to start from: a number, an array, or named states.
    dt
        The length of the step.
    events
        Takes the current state and returns a list of `(rate, change)`. A change is a dict for
        named states, and otherwise has the state's shape. All else that it reads, such as a
        covariate or a draw, stays fixed through the step.
    max_events
        A particle that has more events than this in one step is invalid.

    Returns
    -------
    The new state. Named states come as a dict, whose entries are also its attributes.
    """
    if not (isinstance(max_events, int | np.integer) and 0 < max_events < 2**53):
        raise ValueError(f"`max_events` must be a positive integer, not {max_events!r}.")
    if not callable(events):
        raise ValueError(f"{LABEL} must be a function, such as `lambda x: [(rate * x, -1)]`.")
    dt = as_state(dt, "`dt` of `gillespie` must be").astype("float64")
    if dt.ndim:
        raise ValueError("`dt` of `gillespie` must be one number.")
    x = vars(x) if isinstance(x, States) else x
    given = x if isinstance(x, Mapping) else {None: x}
    start = {key: as_state(value, "`x` of `gillespie` must be") for key, value in given.items()}
    current = {key: pt.tensor(dtype=v.dtype, shape=shape_of(v)) for key, v in start.items()}
    rates, changes = _trace(events, current)
    while fractional := [
        key
        for change in changes
        for key, value in change.items()
        if current[key].dtype == "int64" and not _is_whole(value)
    ]:
        current |= {key: current[key].type.clone(dtype="float64")() for key in fractional}
        rates, changes = _trace(events, current)

    # Only the states that some event changes go through the loop, end to end in one vector.
    moving = {key: v for key, v in current.items() if any(key in change for change in changes)}
    if not moving:
        raise ValueError(f"{LABEL} must change some state.")
    ends = np.cumsum([0, *(np.prod(v.type.shape, dtype=int) for v in moving.values())]).tolist()

    def packed(parts: Parts) -> Variable:
        own = [parts.get(key, np.zeros(v.type.shape)) for key, v in moving.items()]
        return pt.specify_shape(
            pt.join(0, *(pt.flatten(v).astype("float64") for v in own)), ends[-1]
        )

    def unpacked(vector: Variable) -> Parts:
        return start | {
            key: (vector[a:b].reshape(v.type.shape) if v.ndim else vector[a]).astype(v.dtype)
            for (key, v), a, b in zip(moving.items(), ends, ends[1:], strict=False)
        }

    state = pt.vector(dtype="float64", shape=(ends[-1],))
    graphs = [pt.stack(rates), pt.stack([packed(change) for change in changes])]
    graphs = substitute(graphs, {current[key]: v for key, v in unpacked(state).items()})
    end = unpacked(jump(packed(start), dt, state, graphs, int(max_events)))
    return end[None] if None in end else _Named(end)


def _trace(events: Callable[..., Any], current: Parts) -> tuple[list[Variable], list[Parts]]:
    began = serial_number(pt.scalar())
    state = current[None] if None in current else States(**current)  # type: ignore[arg-type]
    pairs = call_with_clock(events, LABEL, (state,), {})
    is_list = isinstance(pairs, list | tuple) and len(pairs) > 0
    if not (is_list and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs)):
        raise ValueError(f"{LABEL} must return a list of `(rate, change)`, one for each event.")
    rates = [as_state(rate, f"A rate in {LABEL} must be").astype("float64") for rate, _ in pairs]
    changes = [_read_change(change, current) for _, change in pairs]
    if any(rate.ndim for rate in rates):
        raise ValueError(
            f"Each rate in {LABEL} must be one number. List an event for each element of a "
            "vector, as in `[(rate * x[i], -np.eye(k)[i]) for i in range(k)]`."
        )
    graphs = [*rates, *(value for change in changes for value in change.values())]
    if any(serial_number(draw) > began for draw in draws_in(graphs)):
        raise ValueError(
            f"{LABEL} makes a draw. Make it before the call, to have it fixed through the step. "
            "For jumps of random size, list an event for each size."
        )
    return rates, changes


def _read_change(change: Any, current: Parts) -> Parts:
    named = change if isinstance(change, Mapping) else {None: change}
    if not named.keys() <= current.keys():
        wanted = "a number or an array" if None in current else f"a dict of some of {list(current)}"
        raise ValueError(f"Each change in {LABEL} must be {wanted}, not {change!r}.")
    parts = {key: as_state(value, f"A change in {LABEL} must be") for key, value in named.items()}
    for key, value in parts.items():
        if (found := shape_of(value)) != current[key].type.shape:
            raise ValueError(
                f"{LABEL} has a change of shape {found} for {repr(key) if key else 'the state'}, "
                f"whose shape is {current[key].type.shape}. Give the change to every element."
            )
    return parts


def _is_whole(change: Variable) -> bool:
    """Constants such as a row of `np.eye` count, so that a state of counts stays one."""
    if change.dtype == "int64":
        return True
    is_constant = all(isinstance(root, Constant) for root in graph_inputs([change]))
    return is_constant and not (Values({})[change] % 1).any()
