"""Running graphs of the model once for each draw."""

from collections.abc import Sequence

import numpy as np
from pymc.pytensorf import find_rng_nodes, replace_rng_nodes, reseed_rngs
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_pmmh.model.parameters import Parameters
from pymc_pmmh.process.graphs import copied

type Draws = dict[Variable, np.ndarray]
"""The values of some inputs of a graph, with a first axis of draws."""


class Evaluator:
    """Graphs of θ and of further inputs, compiled to be run for each draw."""

    def __init__(
        self, parameters: Parameters, graphs: Sequence[Variable], inputs: Sequence[Variable]
    ) -> None:
        graphs = replace_rng_nodes(copied(graphs))
        read = set(ancestors(graphs))
        self._inputs, self._rngs = [v for v in inputs if v in read], find_rng_nodes(graphs)
        self._function = parameters.compile(graphs, self._inputs)

    def __call__(self, thetas: np.ndarray, inputs: Draws, seed: int) -> list[np.ndarray]:
        """Each draw has a seed of its own, so that it does not depend on the others' values."""
        results = []
        for draw, theta in enumerate(thetas):
            if self._rngs:
                reseed_rngs(self._rngs, [seed, draw])
            results.append(self._function(theta, *(inputs[v][draw] for v in self._inputs)))
        return [np.array(values) for values in zip(*results, strict=True)]


def along(axis: int, positions: np.ndarray | slice) -> tuple[np.ndarray | slice, ...]:
    """An index along a variable's axis, in an array that has a first axis of draws."""
    return *[slice(None)] * (axis + 1), positions
