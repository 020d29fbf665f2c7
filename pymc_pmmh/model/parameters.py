"""θ as one flat vector: on its natural scale, and as a position in PyMC's unconstrained space."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.traversal import ancestors

from pymc_pmmh.process.graphs import detached, draws_in, in_order, rebuild, substitute
from pymc_pmmh.process.pymc_internals import default_transform
from pymc_pmmh.process.values import Values

MAX_PARAMETERS = 1_000
ATOMS = ("Censored", "Hurdle")
ELEMENTWISE = ("log", "logodds", "interval", "log_exp_m1", "circular")
TURNS = 3
"""Of the circle that an angle's position spans. Unbounded, its density would have no finite mass.

With one turn, a mode at ±π would be cut into two far halves.
"""


def end_to_end(sizes: Iterable[int]) -> list[slice]:
    """Where each of some arrays lies in their concatenation."""
    return [slice(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


def has_custom_transform(model: pm.Model, rv: Variable) -> bool:
    """Such a transform, `ordered` for one, may constrain a variable more than its prior does."""
    transform = model.rvs_to_transforms[rv]
    default = default_transform(rv.owner.op, rv)
    if transform is None or type(transform) is not type(default):
        return transform is not None
    if transform.name != "interval":
        return vars(transform).get("zerosum_axes") != vars(default).get("zerosum_axes")
    bounds = (own.get_a_and_b(rv.owner.inputs)[:2] for own in (transform, default))
    return not all(map(_is_as_wide, *bounds, (np.less_equal, np.greater_equal)))


def _is_as_wide(bound: Any, default: Any, compare: Callable[..., Any]) -> bool:
    """Whether a transform's bound leaves all the room that the distribution's own does."""
    graphs = [pt.as_tensor(bound), pt.as_tensor(default)]
    if draws_in(graphs):
        return equal_computations(graphs[:1], graphs[1:])
    return bool(compare(*map(Values({}).__getitem__, graphs)).all())


_COMPILING = threading.Lock()


def _compiled(inputs: Sequence[Variable], outputs: Any, trust_input: bool) -> Callable[..., Any]:
    """A PyTensor function stores its arguments in itself, so threads must take turns at it."""
    with _COMPILING:
        function = pm.compile(inputs, outputs, on_unused_input="ignore", trust_input=trust_input)
    lock = threading.Lock()

    def locked(*arguments: Any) -> Any:
        with lock:
            return function(*arguments)

    return locked


def _spans(shapes: Sequence[tuple[int, ...]]) -> list[slice]:
    return end_to_end(map(math.prod, shapes))


def _unpack(flat: Variable, variables: Sequence[Variable], shapes: Sequence[Any]) -> dict[Any, Any]:
    return {
        variable: (flat[span].reshape(shape) if shape else flat[span.start]).astype(variable.dtype)
        for variable, span, shape in zip(variables, _spans(shapes), shapes, strict=True)
    }


def _pack(variables: Sequence[Variable]) -> Variable:
    return pt.concatenate([pt.zeros(0), *(v.ravel().astype("float64") for v in variables)])


class Parameters:
    """The free variables that the sampler proposes.

    A discrete one is the nearest integer to a real position, over which its probability is spread
    evenly. So one kind of proposal, and one kind of integral, serves all parameters.
    """

    def __init__(
        self, model: pm.Model, rvs: Sequence[Variable], potentials: Sequence[Variable],
        placeholders: Mapping[Variable, Variable], trial: Values,
    ) -> None:  # fmt: skip
        self.model, self.rvs, self.potentials = model, list(rvs), list(potentials)
        self.inputs = [placeholders[rv] for rv in rvs]
        self.shapes = [trial.shape(variable) for variable in self.inputs]
        self.spans = dict(zip(self.inputs, _spans(self.shapes), strict=True))
        sizes = [math.prod(shape) for shape in self.shapes]
        self.size = sum(sizes)
        if self.size > MAX_PARAMETERS:
            largest = rvs[sizes.index(max(sizes))]
            raise ValueError(
                f"The model has {self.size:,} parameters, and the limit is {MAX_PARAMETERS:,}. If "
                f"'{largest.name}' is a latent variable, name it in `latent=` to have it "
                "integrated out."
            )
        for rv in rvs:
            if rv.dtype.startswith("float") and any(k in type(rv.owner.op).__name__ for k in ATOMS):
                raise ValueError(
                    f"The prior of '{rv.name}' puts mass on single values, which no proposal would "
                    "hit. Declare a continuous parameter, and clip or switch it in a Deterministic."
                )
        self.placeholders, self.trial = placeholders, trial
        self.value_vars = [model.rvs_to_values[rv] for rv in rvs]

    @cached_property
    def value_shapes(self) -> list[tuple[int, ...]]:
        return [self.trial.shape(self.unconstrained(rv)) for rv in self.rvs]

    @cached_property
    def value_spans(self) -> list[slice]:
        return _spans(self.value_shapes)

    @cached_property
    def discrete(self) -> np.ndarray:
        """Which coordinates of a position stand for integers."""
        return self._by_coordinate([not v.dtype.startswith("float") for v in self.value_vars])

    @cached_property
    def bounded(self) -> np.ndarray:
        """Which coordinates are a log or log odds, or the like."""
        transforms = (self.model.rvs_to_transforms[rv] for rv in self.rvs)
        return self._by_coordinate(
            [own and getattr(own, "name", "") != "zerosum" for own in transforms]
        )

    def _by_coordinate(self, flags: list[Any]) -> np.ndarray:
        sizes = [math.prod(shape) for shape in self.value_shapes]
        return np.repeat(np.array(flags, bool), sizes)

    @cached_property
    def in_priors(self) -> np.ndarray:
        """Which coordinates belong to a parameter that another's prior reads."""
        read = set(ancestors([given for rv in self.rvs for given in rv.owner.inputs]))
        return self._by_coordinate([rv in read for rv in self.rvs])

    @property
    def is_hierarchical(self) -> bool:
        return bool(self.in_priors.any())

    @cached_property
    def ranges(self) -> dict[int, tuple[float, float]]:
        """For each coordinate that is a label or a uniform integer, the positions that it spans."""
        ranges = {}
        for rv, span, shape in zip(self.rvs, self.value_spans, self.value_shapes, strict=True):
            if isinstance(op := rv.owner.op, pm.Categorical | pm.DiscreteUniform):
                given = [
                    self.trial[p] for p in rebuild(op.dist_params(rv.owner), self.placeholders)
                ]
                ends = (0, given[0].shape[-1] - 1) if isinstance(op, pm.Categorical) else given
                low, high = (np.broadcast_to(end, shape).ravel() for end in ends)
                for i in range(len(low)):
                    ranges[span.start + i] = low[i] - 0.5, high[i] + 0.5
        return ranges

    @cached_property
    def default_position(self) -> np.ndarray:
        """Where PyMC starts a chain if it is given no initial values."""
        values = [np.ravel(self.trial[self.unconstrained(rv)]) for rv in self.rvs]
        return np.concatenate([[], *values])

    def with_inputs(self, values: Mapping[Variable, np.ndarray]) -> Self:
        """For kernels that read further inputs, like these `values`, from the end of θ."""
        longer = copy(self)
        longer.inputs = [*self.inputs, *values]
        longer.shapes = [*self.shapes, *(own.shape for own in values.values())]
        longer.spans = dict(zip(longer.inputs, _spans(longer.shapes), strict=True))
        longer.size = sum(map(math.prod, longer.shapes))
        self.trial.known.update(values)
        return longer

    def unconstrained(self, rv: Variable, value: Variable | None = None) -> Variable:
        """What PyMC stores for a free variable, from natural-scale values."""
        value = self.placeholders[rv] if value is None else value
        if (transform := self.model.rvs_to_transforms[rv]) is None:
            return value
        return transform.forward(value, *rebuild(rv.owner.inputs, self.placeholders))

    def compile(
        self, outputs: Sequence[Variable], extra: Sequence[Variable] = ()
    ) -> Callable[..., Any]:
        """A function of natural-scale θ, and of any further inputs."""
        theta = pt.dvector("theta")
        outputs = substitute(outputs, _unpack(theta, self.inputs, self.shapes))
        return _compiled([theta, *extra], outputs, trust_input=not extra)

    def _values(self, position: Variable) -> list[Variable]:
        """Each parameter's share of a position."""
        if self.discrete.any():
            position = pt.switch(self.discrete, pt.round(position), position)
        return list(_unpack(position, self.value_vars, self.value_shapes).values())

    def _natural(
        self, unconstrained: Sequence[Variable]
    ) -> tuple[dict[Variable, Variable], Variable]:
        """Each parameter's natural value, and the log Jacobian of that map."""
        values = dict(zip(self.rvs, unconstrained, strict=True))
        natural: dict[Variable, Variable] = {}
        log_jacobian = pt.constant(0.0, dtype="float64")
        for rv in in_order(self.rvs):
            value = values[rv]
            transform = self.model.rvs_to_transforms[rv]
            if transform is not None:
                inputs = substitute(rebuild(rv.owner.inputs, self.placeholders), natural)
                log_jacobian += transform.log_jac_det(value, *inputs).sum()
                if getattr(transform, "name", "") == "circular":
                    log_jacobian += pt.switch(abs(value) < TURNS * np.pi, 0.0, -np.inf).sum()
                value = transform.backward(value, *inputs)
            natural[self.placeholders[rv]] = value
        return natural, log_jacobian

    def log_prior(
        self, values: Sequence[Variable]
    ) -> tuple[dict[Variable, Variable], Variable, Variable]:
        """From unconstrained values: the natural ones, their log density, and its log Jacobian."""
        natural, log_jacobian = self._natural(values)
        terms = [pm.logp(detached(rv, self.placeholders), self.placeholders[rv]) for rv in self.rvs]
        terms += rebuild(self.potentials, self.placeholders)
        [log_prior] = substitute([sum((term.sum() for term in terms), log_jacobian)], natural)
        return natural, log_prior, log_jacobian

    @cached_property
    def _constrain(self) -> Callable[..., Any]:
        position = pt.dvector("position")
        natural, *densities = self.log_prior(self._values(position))
        result = _pack([*densities, *map(natural.__getitem__, self.inputs)])
        return _compiled([position], result, trust_input=True)

    def constrain(self, position: np.ndarray) -> tuple[float, float, np.ndarray]:
        """The log prior density of a position, the log Jacobian within it, and θ there."""
        result = self._constrain(position)
        return float(result[0]), float(result[1]), result[2:]

    @cached_property
    def _unconstrain(self) -> Callable[..., Any]:
        return self.compile([_pack([self.unconstrained(rv) for rv in self.rvs])])

    def unconstrain(self, theta: np.ndarray) -> np.ndarray:
        return self._unconstrain(theta)[0]

    def influence(self) -> list[tuple[slice, np.ndarray]]:
        """Stretches of a position, each with the elements of θ that it may change."""
        natural, _ = self._natural(self._values(pt.dvector()))
        found = []
        for rv, own, span in zip(self.rvs, self.value_spans, self.spans.values(), strict=True):
            # The bounds of another variable's transform may depend on this one.
            value = natural[self.placeholders[rv]]
            moved = [
                s
                for v, s in self.spans.items()
                if natural[v] is not value and value in ancestors([natural[v]])
            ]
            transform = self.model.rvs_to_transforms[rv]
            if moved or getattr(transform, "name", "log") not in ELEMENTWISE:
                found.append((own, np.r_[span, *moved]))
            else:
                for i in range(own.stop - own.start):
                    start = own.start + i
                    found.append((slice(start, start + 1), np.array([span.start + i])))
        return found

    def to_point(self, theta: np.ndarray) -> dict[str, Any]:
        """θ as users' functions see it."""
        layout = zip(self.rvs, self.spans.values(), self.shapes, strict=True)
        return {
            rv.name: theta[span].reshape(shape).astype(rv.dtype)[()] for rv, span, shape in layout
        }

    def from_point(self, point: Mapping[str, Any]) -> np.ndarray:
        theta = np.empty(self.size)
        for rv, span, shape in zip(self.rvs, self.spans.values(), self.shapes, strict=True):
            if rv.name not in point:
                raise KeyError(
                    f"The point has no value for '{rv.name}'. It needs one on the natural scale "
                    f"for each of {[rv.name for rv in self.rvs]}."
                )
            value = np.asarray(point[rv.name], float)
            if value.shape != shape:
                raise ValueError(f"'{rv.name}' has shape {shape}, but its value has {value.shape}.")
            if not rv.dtype.startswith("float") and (value != np.round(value)).any():
                raise ValueError(f"'{rv.name}' is an integer, but its value is {value}.")
            theta[span] = value.ravel()
        return theta

    def to_values(self, position: np.ndarray) -> dict[str, np.ndarray]:
        """A position as PyMC's samplers hold it."""
        nearest = np.where(self.discrete, np.round(position), position)
        layout = zip(self.value_vars, self.value_spans, self.value_shapes, strict=True)
        return {v.name: nearest[span].reshape(shape).astype(v.dtype) for v, span, shape in layout}

    def from_values(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([[], *(np.ravel(values[v.name]) for v in self.value_vars)])

    def describe(self, theta: np.ndarray) -> str:
        with np.printoptions(precision=4, threshold=8):
            parts = [f"{name}={np.asarray(value)}" for name, value in self.to_point(theta).items()]
        return ", ".join(parts) or "no parameters"
