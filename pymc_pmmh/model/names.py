"""The names of a model's variables and dims, as users and fits have them."""

from typing import Any

import pymc as pm
from pytensor.graph.basic import Variable

from pymc_pmmh.process.tracing import States


def variable_names(variables: Any) -> list[str]:
    """Names from variables, names and named states, alone or in a list."""
    if isinstance(variables, States):
        return variable_names(list(vars(variables).values()))
    if isinstance(variables, str | Variable):
        return [getattr(variables, "name", variables)]
    return [name for variable in variables for name in variable_names(variable)]


def dims_in_fit(model: pm.Model, name: str, ndim: int) -> tuple[str, ...]:
    """A variable's dims, with the names that a fit gives to those that the model leaves unnamed."""
    given = model.named_vars_to_dims.get(name) or [None] * ndim
    numbers = iter(range(ndim))
    return tuple(dim or f"{name}_dim_{next(numbers)}" for dim in given)


def declared_name(model: pm.Model, rv: Variable) -> str:
    """PyMC splits a `y` with missing data into `y_observed` and `y_unobserved`. This gives `y`."""
    stem = rv.name.removesuffix("_observed")
    return stem if f"{stem}_unobserved" in model.named_vars else rv.name
