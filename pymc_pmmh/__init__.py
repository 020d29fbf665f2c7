"""Exact Bayesian inference in PyMC for models whose likelihood can only be estimated."""

from pymc_pmmh.estimators.compiled import compile_likelihood
from pymc_pmmh.process.declare import MarkovProcess
from pymc_pmmh.process.flows import euler_multinomial
from pymc_pmmh.sampler.step import PMMH

__all__ = ["PMMH", "MarkovProcess", "compile_likelihood", "euler_multinomial"]
