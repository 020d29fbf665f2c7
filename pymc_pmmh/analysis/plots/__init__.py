"""Pictures of a fit, on any backend of `arviz_plots`."""

from pymc_pmmh.analysis.plots.estimator import plot_estimator
from pymc_pmmh.analysis.plots.states import plot_states

__all__ = ["plot_estimator", "plot_states"]
