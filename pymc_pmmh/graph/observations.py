"""The data's terms in the likelihood, with what is missing integrated out, and drawn afterwards."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.dist_math import factln, logpow
from pymc.distributions.distribution import PartialObservedRV
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.random.op import RandomVariable

from pymc_pmmh.process.tracing import detached
from pymc_pmmh.process.values import Values


class Term(NamedTuple):
    """A log density, of which each element is a row of data."""

    name: str
    logp: Variable
    present: Any = np.True_
    """Which rows have data."""
    data: np.ndarray | None = None


def split_sums(name: str, logp: Variable) -> list[Term]:
    """Undo a final sum over rows, as a Potential usually has."""
    node = logp.owner
    if node is None:
        return [Term(name, logp)]
    op = getattr(node.op, "scalar_op", None) if logp.ndim == 0 else None
    if isinstance(node.op, Dot) and all(logp.broadcastable):
        return [Term(name, node.inputs[0] * node.inputs[1].T)]
    if isinstance(node.op, Sum | TypeCastingOp | DimShuffle) or isinstance(
        op, ps.Add | ps.Identity
    ):
        return [term for part in node.inputs for term in split_sums(name, part)]
    if isinstance(op, ps.Sub):
        return split_sums(name, node.inputs[0]) + split_sums(name, -node.inputs[1])
    if isinstance(op, ps.Neg | ps.Mul | ps.TrueDiv):  # These distribute over one factor's sum.
        for i, factor in enumerate(node.inputs[: 1 if isinstance(op, ps.TrueDiv) else None]):
            parts = split_sums(name, factor)
            if [part.logp for part in parts] != [factor]:
                rest = node.inputs
                return [Term(name, node.op(*rest[:i], part.logp, *rest[i + 1 :])) for part in parts]
    return [Term(name, logp)]


def _with_gaps(
    rv: Variable, stand_ins: Mapping[Variable, Variable], trial: Values
) -> tuple[Variable, np.ndarray, np.ndarray]:
    """An observed variable's distribution, its data with zeros in the gaps, and the gaps."""
    dist, value = detached(rv, stand_ins), stand_ins[rv]
    data = np.asarray(trial[value])
    if isinstance(dist.owner.op, PartialObservedRV):
        dist, mask = dist.owner.inputs
        missing = np.asarray(trial[mask])
        full = np.zeros(missing.shape + data.shape[1:], data.dtype)
        full[~missing] = data
        return dist, full, np.broadcast_to(missing.T, full.T.shape).T
    # A cast to integers has hidden the NaN that `pm.set_data` was given.
    sources = [np.asarray(trial[root], float) for root in graph_inputs([value])]
    missing = np.isnan(data) | np.any(
        [np.isnan(s) for s in sources if s.shape == data.shape], axis=0
    )
    return dist, np.where(missing, 0, data), missing


def _check_rows(name: str, dist: Variable, rows: tuple[int, ...], trial: Values) -> None:
    """`pm.set_data` may have changed the length of the data and not that of the parameters."""
    op = dist.owner.op
    for parameter in op.dist_params(dist.owner) if isinstance(op, RandomVariable) else ():
        own = trial.shape(parameter)[: dist.ndim - op.ndim_supp]
        if any(n not in (1, whole) for n, whole in zip(own[::-1], rows[::-1], strict=False)):
            raise ValueError(f"'{name}' has {rows} rows of data, but a parameter for {own} rows.")


def observed_terms(
    rv: Variable, stand_ins: Mapping[Variable, Variable], trial: Values
) -> list[Term]:
    dist, data, missing = _with_gaps(rv, stand_ins, trial)
    name, core = (
        rv.name.removesuffix("_observed"),
        tuple(range(-getattr(dist.owner.op, "ndim_supp", 0), 0)),
    )
    _check_rows(name, dist, data.shape[: data.ndim - len(core)], trial)
    if (missing.any(axis=core) != missing.all(axis=core)).any():
        logp = _partial(dist, name)[0](
            pt.as_tensor(data), ~missing, *dist.owner.op.dist_params(dist.owner)
        )
    else:
        logp = pm.logp(dist, pt.as_tensor(data))
    if logp.ndim < data.ndim - len(core) and not missing.any():
        return split_sums(name, logp)
    return [Term(name, logp, ~missing.all(axis=core), data)]


def imputed_draw(
    unobserved: Variable, observed: Variable, stand_ins: Mapping[Variable, Variable], trial: Values
) -> Variable:
    """A draw of a variable's missing values, given the state and the rest of their rows."""
    draw = detached(unobserved, stand_ins)
    if not isinstance(draw.owner.op, PartialObservedRV) or not draw.owner.op.ndim_supp:
        return draw
    dist, data, missing = _with_gaps(observed, stand_ins, trial)
    if (missing.any(axis=-1) == missing.all(axis=-1)).all():
        return draw
    parameters = dist.owner.op.dist_params(dist.owner)
    return _partial(dist, observed.name)[1](pt.as_tensor(data), ~missing, *parameters)[missing]


def _whitened(residual: Variable, seen: np.ndarray, cov: Variable) -> tuple[Variable, Variable]:
    """L⁻¹ times the observed residuals, and L. The unobserved have variance 1 and residual 0."""
    root = pt.linalg.cholesky(
        pt.switch(seen[..., None] & seen[..., None, :], cov, np.eye(seen.shape[-1]))
    )
    return pt.linalg.solve_triangular(
        root, pt.switch(seen, residual, 0), lower=True, b_ndim=1
    ), root


def _elliptical(
    y: Variable, seen: np.ndarray, mean: Variable, cov: Variable
) -> tuple[Variable, ...]:
    """The squared distance of the observed part, half its log determinant, and its length."""
    white, root = _whitened(y - mean, seen, cov)
    return (white**2).sum(-1), pt.log(pt.diagonal(root, axis1=-2, axis2=-1)).sum(-1), seen.sum(-1)


def _normal_logp(y: Variable, seen: np.ndarray, mean: Variable, cov: Variable) -> Variable:
    distance, log_det, count = _elliptical(y, seen, mean, cov)
    return pt.switch(
        pt.isnan(log_det), -np.inf, -(distance + count * np.log(2 * np.pi)) / 2 - log_det
    )


def _student_logp(
    y: Variable, seen: np.ndarray, nu: Variable, mean: Variable, cov: Variable
) -> Variable:
    distance, log_det, count = _elliptical(y, seen, mean, cov)
    constant = pt.gammaln((nu + count) / 2) - pt.gammaln(nu / 2) - count / 2 * pt.log(nu * np.pi)
    logp = constant - log_det - (nu + count) / 2 * pt.log1p(distance / nu)
    return pt.switch(pt.isnan(log_det) | (nu <= 0), -np.inf, logp)


def _normal_rest(
    y: Variable, seen: np.ndarray, mean: Variable, cov: Variable, stretch: Any = 1
) -> Variable:
    """Matheron's rule: move an unconditional draw by its regression on the observed part."""
    draw = mean + stretch * pm.MvNormal.dist(np.zeros(seen.shape), cov)
    white, root = _whitened(y - draw, seen, cov)
    return draw + pt.matvec(cov, pt.linalg.solve_triangular(root.mT, white, lower=False, b_ndim=1))


def _student_rest(
    y: Variable, seen: np.ndarray, nu: Variable, mean: Variable, cov: Variable
) -> Variable:
    distance, _, count = _elliptical(y, seen, mean, cov)
    stretch = pt.sqrt((nu + distance) / pm.ChiSquared.dist(nu + count))
    return _normal_rest(y, seen, mean, cov, stretch[..., None])


def _multinomial_logp(y: Variable, seen: np.ndarray, n: Variable, p: Variable) -> Variable:
    rest = n - y.sum(-1)  # The missing categories count as one.
    lumped = logpow(pt.switch(seen, 0, p).sum(-1), rest) - factln(rest)
    valid = (rest >= 0) & (p >= 0).all(-1) & pt.isclose(p.sum(-1), 1)
    return pt.switch(valid, factln(n) + (logpow(p, y) - factln(y)).sum(-1) + lumped, -np.inf)


def _multinomial_rest(y: Variable, seen: np.ndarray, n: Variable, p: Variable) -> Variable:
    shares = pt.switch(seen, 0, p)
    shares = pt.switch(shares.sum(-1, keepdims=True) > 0, shares, 1)
    return pm.Multinomial.dist(n - y.sum(-1), shares / shares.sum(-1, keepdims=True))


def _dirichlet_logp(y: Variable, seen: np.ndarray, a: Variable) -> Variable:
    rest = pt.switch(seen, 0, a).sum(-1)
    lumped = pt.switch(seen.all(-1), 0, logpow(1 - y.sum(-1), rest - 1) - pt.gammaln(rest))
    own = pt.switch(seen, logpow(y, a - 1) - pt.gammaln(a), 0).sum(-1)
    return pt.switch((a > 0).all(-1), pt.gammaln(a.sum(-1)) + own + lumped, -np.inf)


def _dirichlet_rest(y: Variable, seen: np.ndarray, a: Variable) -> Variable:
    shares = pt.switch(seen, 0, pm.Gamma.dist(a, 1, shape=seen.shape))
    return shares * ((1 - y.sum(-1)) / shares.sum(-1))[..., None]


PARTIAL_ROWS = {
    "multivariate_normal": (_normal_logp, _normal_rest),
    "multivariate_studentt": (_student_logp, _student_rest),
    "multinomial": (_multinomial_logp, _multinomial_rest),
    "dirichlet": (_dirichlet_logp, _dirichlet_rest),
}
"""The marginal density of the part of a row that was seen, and a draw of the rest given that."""


def _partial(dist: Variable, name: str) -> Any:
    if dist.owner.op.name not in PARTIAL_ROWS:
        raise NotImplementedError(
            f"Some rows of '{name}' are partly missing, which is supported for MvNormal, "
            "MvStudentT, Multinomial and Dirichlet. Mark those rows as wholly missing."
        )
    return PARTIAL_ROWS[dist.owner.op.name]
