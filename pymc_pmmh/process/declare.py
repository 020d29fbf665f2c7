"""`MarkovProcess`: reading its arguments, and registering its states with the model."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import apply_ancestors
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor

from pymc_pmmh.process.dynamics import Dynamics
from pymc_pmmh.process.graphs import draws_in
from pymc_pmmh.process.holes import warn_of_holes
from pymc_pmmh.process.op import make_paths
from pymc_pmmh.process.schedule import (
    Clock,
    as_times,
    check_labels,
    check_steps,
    check_times,
    new_clock,
)
from pymc_pmmh.process.tracing import Keys, States, as_state, call_with_clock, trace_step
from pymc_pmmh.process.values import Values, shape_of

type Dims = str | Sequence[str] | None


def MarkovProcess(
    name: str,
    init: Any,
    transition: Callable[..., Any],
    *,
    dims: Dims = None,
    shape: int | Sequence[int] | None = None,
    state_dims: Mapping[str, Dims] | None = None,
    times: Any = None,
    t0: Any = None,
    max_dt: float | None = None,
    reset: str | Sequence[str] = (),
    panel: str | None = None,
) -> Any:
    """Declare a latent Markov process, whose path is a free variable of the model.

    Parameters
    ----------
    name
        The variable's name. A named state `S` becomes the variable `{name}_S`.
    init
        The state at the first time, or at `t0`: a `.dist()`, a constant or an expression. A dict
        of these gives named states. In a panel it may be a function of `unit`.
    transition
        Takes the state of one particle and returns the next, as any expression of `.dist()` draws,
        model variables and data. It may also ask by name for `t` (the time of the state passed
        in), `dt`, `index` (the position in the path that this gap leads to) and `unit`.
    dims, shape
        Of the path: the panel if there is one, then time, then the axes of an unnamed state.
    state_dims
        The dims of those named states that are not scalars.
    times
        Increasing times at which the state is kept, by default 0, 1, 2 and so on. A panel may
        have a row for each unit, the shorter ones padded with NaN.
    t0
        A start before the first time.
    max_dt
        Cuts each gap into the fewest equal substeps that are no longer than this.
    reset
        Named states that are set to zero at the start of each gap, to count events in it.
    panel
        Names the first of `dims` as independent series.

    Returns
    -------
    The path, or for named states an object with one path for each name.
    """
    model = pm.modelcontext(None)
    dims = _as_tuple(dims)
    if panel is not None and (dims[:1] != (panel,) or len(dims) < 2):
        raise ValueError(f"`dims` of '{name}' must begin with its panel, '{panel}', and then time.")
    if max_dt is not None:
        if not (isinstance(max_dt, Real) and 0 < max_dt < np.inf):
            raise ValueError(
                f"`max_dt` of '{name}' must be a positive number in the unit of `times`, or None."
            )
        max_dt = float(as_times(max_dt, name, "max_dt"))
    leading = 1 if panel is None else 2
    lengths = [model.dim_lengths.get(dim) for dim in dims] if shape is None else _as_tuple(shape)
    grid, start = _read_times(name, times, t0, max_dt, [*lengths, None, None][:leading])
    if len(dims) >= leading:
        check_labels(name, dims[leading - 1], model.coords, has_times=times is not None)
        if times is None:
            warn_of_holes(name, dims[leading - 1], model.coords.get(dims[leading - 1]))
    if isinstance(reset, Mapping):
        raise TypeError(
            f"`reset` of '{name}' must be a list of names, such as {list(reset)}, and not a dict: "
            "these states always restart from zero."
        )

    clock = new_clock()
    if callable(init) and not isinstance(init, Variable):
        init = call_with_clock(init, f"`init` of '{name}'", (), {"unit": clock.unit})
    keys = tuple(init) if isinstance(init, Mapping) else None
    reset = _as_tuple(reset)
    state_dims = state_dims or {}
    if unknown := [key for key in (*reset, *state_dims) if key not in (keys or ())]:
        raise ValueError(
            f"`reset` or `state_dims` names {unknown}, but '{name}' has no such state."
        )
    if keys is None:
        names, inits = [name], [init]
        own_dims, own_lengths = [dims[leading:]], [lengths[leading:]]
    elif len(lengths) > leading or not keys:
        raise ValueError(
            f"'{name}' needs at least one named state, and the axes of those go in `state_dims`."
        )
    else:
        names = [f"{name}_{key}" for key in keys]
        inits = [init[key] for key in keys]
        own_dims = [_as_tuple(state_dims.get(key)) for key in keys]
        own_lengths = [[model.dim_lengths.get(dim) for dim in own] for own in own_dims]
    if taken := [n for n in names if model.name_for(n) in model.named_vars]:
        raise ValueError(f"The model already has a variable named '{taken[0]}'.")
    inits = [_read_init(*args) for args in zip(names, inits, own_lengths, strict=True)]
    states, inits, step = _read_transition(name, transition, keys, inits, clock)

    process = Dynamics(
        model.name_for(name), keys, states, clock, inits, step,
        [key in reset for key in keys or [None]], grid, start, max_dt,
        starts_early=t0 is not None, is_panel=panel is not None, has_times=times is not None,
    )  # fmt: skip
    paths = make_paths(process, model.basic_RVs)
    for path, path_name, own, state in zip(paths, names, own_dims, states, strict=True):
        path_dims = (*dims[:leading], *own)
        path_dims += tuple(f"{path_name}_dim_{i}" for i in range(len(path_dims), path.ndim))
        for dim, size in zip(
            path_dims, (*shape_of(grid)[-leading:], *state.type.shape), strict=True
        ):
            if dims and dim not in model.dim_lengths:
                model.add_coord(dim, length=size)
        model.register_rv(path, path_name, dims=path_dims if dims else None)
    return paths[0] if keys is None else States(**dict(zip(keys, paths, strict=True)))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple | set) else (value,)


def _size(length: Any) -> int:
    """A length, which may be symbolic, with the model's present data."""
    return int(Values({})[pt.as_tensor(length)])


def _read_times(
    name: str, times: Any, t0: Any, max_dt: float | None, lengths: Sequence[Any]
) -> tuple[Variable, Variable]:
    """The times as a matrix with a row for each series, and the time at which each one starts."""
    units, length = lengths if len(lengths) == 2 else (1, lengths[0])
    if times is None and length is None:
        raise ValueError(
            f"The length of '{name}' is unknown. Give `dims` that the model has coords for, "
            "`shape` or `times`."
        )

    def tensor(values: Any, argument: str) -> Variable:
        if not isinstance(values, Variable):
            return pt.as_tensor(as_times(values, name, argument))
        if draws_in([values]):
            raise ValueError(f"`{argument}` of '{name}' must be data: it cannot be random.")
        return values.astype("float64")

    if times is None:
        check_steps(name, _size(length))
        times = pt.arange(length, dtype="float64")
    else:
        times = tensor(times, "times")
    if not times.ndim:
        raise ValueError(f"`times` of '{name}' must be an array. For a length, use `shape`.")
    if units is None and times.ndim == 2:
        units = times.shape[0]
    if units is None:
        raise ValueError(f"The panel of '{name}' must be a dim that the model has coords for.")
    values = Values({})
    found = values.shape(times)
    n_units = _size(units)
    n_times = found[-1] if length is None else _size(length)
    if times.ndim > len(lengths) or found not in ((n_units, n_times), (n_times,)):
        in_each = f" in each of {n_units} series" if len(lengths) == 2 else ""
        raise ValueError(
            f"`times` of '{name}' has shape {found}, but its dims or shape ask for {n_times} "
            f"times{in_each}."
        )
    grid = pt.broadcast_to(times, (units, times.shape[-1]))
    if t0 is None:
        start = grid[:, :1].ravel()
    else:
        start = tensor(t0, "t0")
        if values.shape(start) not in ((), (n_units,)):
            raise ValueError(
                f"`t0` of '{name}' must be one number, or one for each series of a panel."
            )
        start = pt.broadcast_to(start, (units,))
    check_times(name, values[grid], values[start], max_dt)
    return grid, start


def _read_init(name: str, init: Any, lengths: Sequence[Any]) -> Variable:
    """Check one state's initial value against its dims, and give it a static shape."""
    init = as_state(init, f"`init` of '{name}' must be")
    found = shape_of(init)
    if not lengths or (None in lengths and len(lengths) == len(found)):
        return pt.specify_shape(init, found)
    wanted = tuple(None if n is None else _size(n) for n in lengths)
    if found == () and None not in wanted and not draws_in([init], pm.modelcontext(None).basic_RVs):
        return pt.broadcast_to(init, wanted)
    if found != wanted:
        raise ValueError(
            f"`init` of '{name}' has shape {found}, but its dims ask for states of shape {wanted}. "
            "Give a `.dist()` that `shape`; in a panel, make `init` a function of `unit`."
        )
    return pt.specify_shape(init, found)


def _read_transition(
    name: str, transition: Callable[..., Any], keys: Keys, inits: Sequence[Variable], clock: Clock
) -> tuple[list[Variable], list[Variable], list[Variable]]:
    """Trace the transition. Each state gets a placeholder, a start and a next value of one type."""
    label = f"`transition` of '{name}'"
    dtypes = [init.dtype for init in inits]
    shapes = [init.type.shape for init in inits]
    while True:
        states = [pt.tensor(dtype=d, shape=shape) for d, shape in zip(dtypes, shapes, strict=True)]
        step = trace_step(transition, label, keys, states, clock)
        needed = [
            "float64" if dtype == "float64" or _is_real(output) else "int64"
            for output, dtype in zip(step, dtypes, strict=True)
        ]
        if needed == dtypes:
            break
        dtypes = needed  # An integer start has turned out to be a real state: trace it as one.
    for key, state, output in zip(keys or [name], states, step, strict=True):
        if (found := shape_of(output)) != state.type.shape:
            raise ValueError(
                f"{label} returns shape {found} for '{key}', whose `init` has shape "
                f"{state.type.shape}."
            )
    starts = [init.astype(dtype) for init, dtype in zip(inits, dtypes, strict=True)]
    step = [
        pt.specify_shape(output, state.type.shape).astype(state.dtype)
        for output, state in zip(step, states, strict=True)
    ]
    return states, starts, step


def _is_real(output: Variable) -> bool:
    """Whether a next state must be real: it is, or it has reals written into its elements."""
    return output.dtype == "float64" or any(
        isinstance(node.op, IncSubtensor | AdvancedIncSubtensor)
        and [v.dtype.startswith("float") for v in node.inputs[:2]] == [False, True]
        for node in apply_ancestors([output])
    )
