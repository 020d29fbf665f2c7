"""Taking a tensor graph apart: one element of a variable, for many rows at once, as a scalar.

`element(variable, flat)` pushes a flat index down the graph until it meets constants, θ, a draw or
the latent state. `flat` has an entry for each row, or one for all; -1 marks a row that does not
need the value. A row is a step of the transition, or an element of an observed variable.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

from pymc_pmmh.compiler import callbacks, jumps
from pymc_pmmh.compiler.codegen import MAX_OPERATIONS, TOO_LARGE
from pymc_pmmh.compiler.dependence import Dependence, Depends, not_rngs
from pymc_pmmh.compiler.draws import Draw
from pymc_pmmh.compiler.environment import Environment
from pymc_pmmh.compiler.expressions import Expr, Level, choose, constant, load, switch
from pymc_pmmh.process.graphs import substitute, takes_rng

type Flat = np.ndarray
type Reader = Callable[[Flat], Expr]
type Rule = Callable[[Scalariser, Variable, Flat], Expr | None]
"""Gives an element of an Op's output from those of its inputs, or None if it cannot."""


class SharedDrawError(Exception):
    """Two rows that should be independent read the same draw."""


class NoScalarFormError(Exception):
    """The message lacks its subject, which the catcher knows."""


class Scalariser:
    """Scalar expressions for one kernel.

    `readers` give the elements of latent variables, and `clock` the values of t, dt, index and
    unit in each row. A normal draw reads the next row of the frame from `noise_row` on.
    """

    def __init__(
        self, rule: Rule, env: Environment, readers: Mapping[Variable, Reader],
        clock: Mapping[Variable, np.ndarray] | None = None, noise_row: int = 0,
    ) -> None:  # fmt: skip
        self.rule, self.env = rule, env
        self.readers = readers
        self.clock = clock or {}
        self.noise_row = noise_row
        self.trial = env.parameters.trial
        self.noises = self.sites = 0
        self.is_random = False
        self.theta_reads: list[np.ndarray] = []
        """Positions in θ that were read, with a column for each row or one for all."""
        self.depends = Dependence(
            dict.fromkeys(env.parameters.inputs, Depends.THETA)
            | dict.fromkeys(self.clock, Depends.CLOCK)
            | dict.fromkeys(readers, Depends.PARTICLE)
        )
        self._elements: dict[tuple[Variable, bytes], Expr] = {}
        self._memo: dict[Any, Any] = {}
        self._drawn: dict[Apply, list[tuple[Flat, list[Expr]]]] = defaultdict(list)

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def shape(self, variable: Variable) -> tuple[int, ...]:
        return self.trial.shape(variable)

    def ids(self, variable: Variable) -> np.ndarray:
        """The flat index of each element of a variable."""
        shape = self.shape(variable)
        return self.once(shape, lambda: np.arange(math.prod(shape)).reshape(shape))

    def check_shape(self, variable: Variable) -> None:
        """Refuse what differs between particles, unless its shape is always the same."""
        if (Depends.RAGGED | Depends.PARTICLE) in self.depends(variable):
            raise NoScalarFormError(
                "has a slice, a loop or a draw whose length depends on the state, the parameters "
                "or the time. Keep lengths fixed and mask the rest, as in "
                "`pt.switch(np.arange(n) < k, x, 0)`."
            )

    def is_shared(self, variable: Variable) -> bool:
        """Whether all particles have the same value."""
        return Depends.PARTICLE not in self.depends(variable)

    def element(self, variable: Variable, flat: Flat) -> Expr:
        flat = flat[:1] if len(flat) == 1 or (flat == flat[0]).all() else flat
        if len(flat) == 1 and flat[0] < 0:
            return constant(0)
        key = variable, flat.tobytes()
        if key not in self._elements:
            if len(self._elements) > 10 * MAX_OPERATIONS:  # Most elements cost no operation.
                raise NoScalarFormError(TOO_LARGE)
            self._elements[key] = self._element(variable, flat)
        return self._elements[key]

    def pick(self, variable: Variable, where: np.ndarray, flat: Flat) -> Expr:
        """The element of `variable` whose flat index is element `flat` of the array `where`."""
        return self.element(variable, np.where(flat >= 0, where.flat[flat], -1))

    def core(self, variable: Variable, ndim: int, batch: tuple[int, ...], flat: Flat) -> np.ndarray:
        """The array over a variable's last `ndim` axes, at one place in its batch axes."""
        ids = self.ids(variable)
        shape = ids.shape[ids.ndim - ndim :]
        ids = np.broadcast_to(ids, batch + shape)
        elements = np.empty(shape, object)
        for index in np.ndindex(shape):
            elements[index] = self.pick(variable, ids[..., *index], flat)
        return elements

    def split(self, node: Apply, output: int, flat: Flat) -> tuple[tuple[int, ...], Flat, Flat]:
        """The axes over which an Op acts alike, each row's place in them, and its index there."""
        shape = self.shape(node.outputs[output])
        ndim = len(shape) if isinstance(node.op, Elemwise) else 0
        ndim = node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else ndim
        place, position = np.where(flat >= 0, np.divmod(flat, math.prod(shape[ndim:])), -1)
        return shape[:ndim], place, position

    def _element(self, variable: Variable, flat: Flat) -> Expr:
        depends = self.depends(variable)
        if variable in self.readers:
            return self.readers[variable](flat)
        if variable in self.env.offsets or variable in self.clock or not depends:
            return self.look_up(variable, flat)
        node = variable.owner
        self.is_random |= takes_rng(node)
        for argument in (variable, *node.inputs):
            self.check_shape(argument)
        if isinstance(node.op, Draw):
            return self._draw(node, flat)
        particle = Depends.PARTICLE in depends
        ragged = any(Depends.RAGGED in self.depends(v) for v in (variable, *node.inputs))
        if (particle or not ragged) and (expr := self.rule(self, variable, flat)) is not None:
            return expr
        return self._callback(variable, flat) if particle else self.look_up(variable, flat)

    def look_up(self, variable: Variable, flat: Flat, offset: Expr | None = None) -> Expr:
        """Read from a variable that is the same for all particles, `offset` places after `flat`."""
        depends = self.depends(variable)
        size = self.ids(variable).size
        needed = flat >= 0
        flat = np.where(needed, flat, flat.max())
        rows = 1
        if Depends.CLOCK in depends:
            rows = len(next(iter(self.clock.values())))
            flat = flat + size * np.arange(rows)
            variable = self.once((variable, "rows"), lambda: self._for_all_rows(variable))
        if Depends.THETA not in depends:
            values = np.asarray(self.trial[variable], float).ravel()
            if offset is None:
                return constant(values[flat])
            start = self.once((variable, "constant"), lambda: self.env.add_constant(values))
        else:
            start = self.env.add_table(variable, size * rows)
            if offset is None and variable not in self.env.tables:
                self.theta_reads.append(np.where(needed, start + flat, -1)[None])
            else:
                self.theta_reads.append(self.env.dependencies(variable)[:, None])
        return load("env", constant(start + flat) + (offset or 0))

    def _for_all_rows(self, variable: Variable) -> Variable:
        clock = {old: pt.as_tensor(values) for old, values in self.clock.items()}
        if any(Depends.RAGGED in self.depends(v) for v in ancestors([variable])):

            def one_row(*values: Variable) -> list[Variable]:
                return substitute([variable], dict(zip(clock, values, strict=True)))

            whole = pytensor.map(one_row, list(clock.values()), return_updates=False)
        else:
            whole = clock[variable] if variable in clock else vectorize_graph(variable, clock)
        self.trial[whole]  # An index past the end raises here, where NumPy checks it.
        return whole

    def _draw(self, node: Apply, flat: Flat) -> Expr:
        """A row that asks for the same element twice gets the same draw."""
        size = math.prod(node.op.core)
        batch = np.where(flat >= 0, flat // size, -1)
        seen = self.once((node, "seen"), lambda: np.zeros(math.prod(node.op.batch), bool))
        requests = self._drawn[node] if seen[batch[batch >= 0]].any() else []
        seen[batch[batch >= 0]] = True
        earlier = [(batch == other, values) for other, values in requests]
        unmatched = ~np.any(np.broadcast_arrays(batch < 0, *(same for same, _ in earlier)), axis=0)
        if unmatched.any():
            batch = np.where(unmatched, batch, -1)
            fresh = self._new_draw(node, batch)
            self._drawn[node].append((batch, fresh))
            earlier.append((unmatched, fresh))
        result = None
        for same, values in earlier:
            if (same & (flat >= 0)).any():
                value = choose(values, flat % size)
                result = value if result is None else switch(same, value, result)
        return constant(result)

    def check_rows_draw_apart(self, rows: int) -> None:
        for requests in self._drawn.values():
            elements = np.concatenate([np.broadcast_to(batch, rows) for batch, _ in requests])
            if len(np.unique(elements[elements >= 0])) < (elements >= 0).sum():
                raise SharedDrawError

    def _new_draw(self, node: Apply, flat: Flat) -> list[Expr]:
        kind, batch = node.op.kind, node.op.batch
        if kind == "normal":
            self.noises += 1
            return [load("frame", self.noise_row + self.noises - 1)]
        if kind == "current":  # The state within a step of `gillespie`.
            return [Expr(kind, (), j, Level.PARTICLE) for j in range(*node.op.core)]
        if kind == "jumps":
            start, dt, rates, changes, most = (self.core(v, v.ndim, (), flat) for v in node.inputs)
            self.sites += 1
            return jumps.final_state(
                list(start),
                dt.item(),
                list(rates),
                changes,
                most.item().value,
                self.sites,
                self.env,
            )
        ndims = getattr(kind, "ndims_params", [int(kind == "categorical")] * len(node.inputs))
        args = [self.core(v, n, batch, flat) for v, n in zip(node.inputs, ndims, strict=True)]
        if not isinstance(kind, str):
            function = callbacks.random_variable(kind, [v.dtype for v in node.inputs])
            return self._call_back(function, args, math.prod(node.op.core))
        self.sites += 1
        if kind == "uniform":
            return [Expr(kind, (), self.sites, Level.PARTICLE)]
        block = Expr(kind, [e for arg in args for e in arg.flat], (self.sites, 1), Level.PARTICLE)
        return [Expr("result", [block], 0)]

    def _callback(self, variable: Variable, flat: Flat) -> Expr:
        node = variable.owner
        batch, place, position = self.split(node, variable.index, flat)
        # One call gives all outputs, and serves all rows if it draws, or they would not agree.
        place = np.zeros(1, int) if takes_rng(node) else place
        outputs = not_rngs(node.outputs)
        ends = np.cumsum([0, *(math.prod(self.shape(v)[len(batch) :]) for v in outputs)]).tolist()

        def varies(v: Variable) -> bool:
            return bool(self.depends(v)) or max(self.shape(v)[: len(batch)], default=1) > 1

        def call() -> list[Expr]:
            inputs = not_rngs(dict.fromkeys(node.inputs))
            varying = [v for v in inputs if varies(v)]
            args = [self.core(v, len(self.shape(v)) - len(batch), batch, place) for v in varying]
            fixed = {v: self.trial[v] for v in inputs if v not in varying}
            function = callbacks.any_node(node, fixed, varying, len(batch))
            return self._call_back(function, args, ends[-1])

        values = self.once((node, place.tobytes()), call)
        return choose(values[ends[outputs.index(variable)] :], position)

    def _call_back(
        self, function: callbacks.Batched, args: list[np.ndarray], size: int
    ) -> list[Expr]:
        callback = callbacks.Callback(function, [arg.shape for arg in args], size)
        self.env.callbacks.append(callback)
        self.sites += 1
        operands = [self.env.add_address(callback.address), *(e for arg in args for e in arg.flat)]
        block = Expr("callback", operands, (self.sites, size), Level.PARTICLE)
        return [Expr("result", [block], position) for position in range(size)]
