"""What this package uses of PyMC's internals, and all that differs between PyMC's versions.

Check these on an upgrade. Subclasses also set `_print_name`, `_state_class` and the two hooks of
the progress bar.
"""

from typing import Any

import pymc as pm
from pymc.data import MinibatchOp
from pymc.distributions.censored import CensoredRV
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.distribution import _support_point as support_point_rules
from pymc.distributions.mixture import _BaseMixtureRV as BaseMixtureRV
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.multivariate import _LKJCholeskyCovRV as LKJCholeskyCovRV
from pymc.distributions.timeseries import AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pymc.distributions.transforms import _default_transform as default_transform
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.abstract import _logcdf as logcdf_rules
from pymc.logprob.abstract import _logprob as logprob_rules
from pymc.logprob.utils import CheckParameterValue
from pymc.sampling import mcmc


def needs_no_logp[T: type](kind: T) -> T:
    """Keep `pm.sample` from building the model's logp when given one step of this kind.

    Before 6.5 it does so to choose steps, even with none left to choose. That fails for a latent
    variable that can only be simulated. Calls with any other step go on to PyMC unchanged.
    """
    if not pm.__version__.startswith(("6.3.", "6.4.")):
        return kind
    assign = mcmc.assign_step_methods

    def assign_step_methods(model: pm.Model, step: Any = None, methods: Any = None) -> Any:
        steps: list[Any] = list(step) if isinstance(step, list | tuple) else [step]
        is_alone = len(steps) == 1 and isinstance(steps[0], kind)
        if is_alone and set(steps[0].vars) == set(model.value_vars):
            return steps, {}
        return assign(model, step, methods)

    mcmc.assign_step_methods = assign_step_methods
    return kind
