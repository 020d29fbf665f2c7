"""Kernels that are compiled together. They hold no state, so any number of threads may run them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pymc_pmmh.compiler.codegen import Outputs, write_kernel
from pymc_pmmh.compiler.environment import Environment
from pymc_pmmh.compiler.expressions import Expr, Level, load, transform
from pymc_pmmh.compiler.sharing import made_alike
from pymc_pmmh.numerics.native import call, entry
from pymc_pmmh.numerics.threads import listen


@entry
def _run_once(address: int, env: np.ndarray) -> None:
    call(address, env, 0, env, 0)


class Program:
    """What depends on θ alone is computed once by `fill`, and the kernels read it from `env`."""

    def __init__(
        self, environment: Environment, kernels: Sequence[Outputs], label: str,
        shared: Sequence[Expr] = (),
    ) -> None:  # fmt: skip
        self.environment = environment
        derived: dict[bytes, tuple[int, Expr]] = {}

        def hoisted(node: Expr) -> Expr:
            is_at_hand = node.op == "constant" or (node.op == "env" and node.args[0].known)
            if node.level > Level.THETA or is_at_hand:
                return node
            position, _ = derived.setdefault(node.key, (environment.size + len(derived), node))
            return load("env", position)

        def hoist_arguments(node: Expr, args: list[Expr]) -> Expr:
            if node.level == Level.THETA:
                return node
            return Expr(node.op, list(map(hoisted, args)), node.value, node.level)

        kernels = [
            dict(zip(own, map(hoisted, transform(own.values(), hoist_arguments)), strict=True))
            for own in kernels
        ]
        self.kernels = tuple(write_kernel(own, label) for own in made_alike(kernels))
        self.places = np.array([hoisted(own).args[0].value for own in shared], int)
        """Where `fill` leaves each of `shared`, which depend on θ and nothing else."""
        self._derived = dict(derived.values())

    def new_env(self) -> np.ndarray:
        env = np.zeros(self.environment.size + len(self._derived) + 1)
        for start, values in self.environment.constants:
            env[start : start + values.size] = values
        return env

    @cached_property
    def _derive(self) -> int:
        return write_kernel(self._derived, "The model", into="env").address

    def fill(self, env: np.ndarray, theta: np.ndarray) -> None:
        env[: theta.size] = theta
        if tables := self.environment.tables:
            for span, values in zip(tables.values(), self.environment.tabulate(theta), strict=True):
                env[span] = values
        if self._derived:
            _run_once(self._derive, env)

    def raise_callback_errors(self) -> None:
        for callback in self.environment.callbacks:
            callback.raise_error()
        listen()
