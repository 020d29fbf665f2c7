"""The undocumented parts of PyTensor that this package uses: check them on an upgrade."""

from pytensor.graph.basic import Variable

# Importing this also has Numba give random names to compiled symbols. Without that, two closures of
# one function could get the same name in different processes, and be merged when both are loaded.
from pytensor.link.numba.cache import NUMBA_CACHE_PATH
from pytensor.link.numba.dispatch.basic import (
    numba_funcify,
    numba_funcify_ensure_cache,
    register_funcify_default_op_cache_key,
)
from pytensor.link.numba.dispatch.cython_support import wrap_cython_function


def serial_number(variable: Variable) -> int:
    """PyTensor numbers its variables in the order in which they are made."""
    return int(variable.auto_name.removeprefix("auto_"))
