"""Exact Bayesian inference in PyMC for models whose likelihood can only be estimated."""

from pymc_pmmh.estimators.compiled import compile_likelihood
from pymc_pmmh.process.declare import MarkovProcess
from pymc_pmmh.process.flows import euler_multinomial
