"""Exact Bayesian inference in PyMC for models whose likelihood can only be estimated."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pymc_pmmh.analysis.cluster import sample_on
from pymc_pmmh.analysis.comparison.evidence import compare_evidence, evidence
from pymc_pmmh.analysis.comparison.groups import compute_group_log_likelihood
from pymc_pmmh.analysis.comparison.lfo import lfo
from pymc_pmmh.analysis.diagnosis.diagnose import diagnose
from pymc_pmmh.analysis.forecasting.forecast import forecast
from pymc_pmmh.analysis.maximum.find import find_maximum
from pymc_pmmh.analysis.one_step.predictions import one_step_ahead
from pymc_pmmh.analysis.replay import replay
from pymc_pmmh.analysis.resume import resume
from pymc_pmmh.estimators.compiled import compile_likelihood
from pymc_pmmh.process.declare import MarkovProcess
from pymc_pmmh.process.events import gillespie
from pymc_pmmh.process.flows import euler_multinomial
from pymc_pmmh.step import PMMH

if TYPE_CHECKING:
    from pymc_pmmh.analysis.plots import plot_estimator, plot_states

__all__ = [
    "PMMH",
    "MarkovProcess",
    "compare_evidence",
    "compile_likelihood",
    "compute_group_log_likelihood",
    "diagnose",
    "euler_multinomial",
    "evidence",
    "find_maximum",
    "forecast",
    "gillespie",
    "lfo",
    "one_step_ahead",
    "plot_estimator",
    "plot_states",
    "replay",
    "resume",
    "sample_on",
]


def __getattr__(name: str) -> Any:
    """Import the plots on first use: their libraries take as long to load as PyMC does."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("pymc_pmmh.analysis.plots"), name)
