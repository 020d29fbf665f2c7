"""Where kernels find what all particles share: θ, tables that PyTensor computes, and constants.

All of it lies in one array, `env`. Its positions are handed out while a model's graphs are taken
apart, and do not change afterwards. The array itself belongs to whoever runs the kernels.
"""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_pmmh.compiler.expressions import Expr, load
from pymc_pmmh.model.parameters import Parameters


class Environment:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.size = parameters.size
        self.offsets = {variable: span.start for variable, span in parameters.spans.items()}
        self.tables: dict[Variable, slice] = {}
        self.constants: list[tuple[int, np.ndarray]] = []
        self.callbacks: list[Any] = []
        self._latest: tuple[Any, Any] = None, None
        self._lock = threading.Lock()

    def _reserve(self, size: int) -> int:
        self.size += size
        return self.size - size

    def add_constant(self, values: Any) -> int:
        values = np.asarray(values, float).ravel()
        start = self._reserve(values.size)
        self.constants.append((start, values))
        return start

    def add_table(self, variable: Variable, size: int) -> int:
        if variable not in self.offsets:
            start = self.offsets[variable] = self._reserve(size)
            self.tables[variable] = slice(start, start + size)
        return self.offsets[variable]

    def add_address(self, address: int) -> Expr:
        """A function's address, which must stay out of source code that is cached on disk."""
        return load("env", self.add_constant(address))

    @property
    def varying(self) -> np.ndarray:
        """The positions of θ, and then of each table."""
        return np.r_[: self.parameters.size, *self.tables.values()]

    def dependencies(self, variable: Variable) -> np.ndarray:
        """The positions in θ that a table may depend on."""
        read = set(ancestors([variable]))
        spans = [span for v, span in self.parameters.spans.items() if v in read]
        return np.r_[*spans, 0:0]

    def tabulate(self, theta: np.ndarray) -> Any:
        """The values of the tables. Threads that share an estimate compute them only once."""
        with self._lock:
            if (key := theta.tobytes()) != self._latest[0]:
                self._latest = key, self._tabulate(theta.copy())
            return self._latest[1]

    @cached_property
    def _tabulate(self) -> Callable[..., Any]:
        return self.parameters.compile([pt.as_tensor(table).ravel() for table in self.tables])
