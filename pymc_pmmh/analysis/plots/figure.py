"""A figure with titled panels, its colours, and what is drawn in more than one kind of plot."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection, visuals

PAST, FUTURE, DATA = "#1f77b4", "#e8751a", "#333333"
CHAINS = (PAST, FUTURE, "#2ca02c", "#9467bd", "#8c564b", "#e377c2")
NO_DATA = xr.DataArray(np.nan)


def new_figure(
    titles: Sequence[str], backend: str | None, **kwargs: Any
) -> tuple[PlotCollection, list[Any]]:
    columns = 1 + (len(titles) > 4)
    rows = math.ceil(len(titles) / columns)
    size = {"figsize": (400 + 500 * columns, 40 + 230 * rows), "figsize_units": "dots"}
    kwargs["figure_kwargs"] = size | kwargs.get("figure_kwargs", {})
    panels = xr.Dataset(dict.fromkeys(titles, 0))
    kwargs.setdefault("col_wrap", columns)
    plots = PlotCollection.wrap(panels, cols=["__variable__"], backend=backend, **kwargs)
    targets = [plots.get_target(title, {}) for title in titles]
    for title, target in zip(titles, targets, strict=True):
        visuals.labelled_title(NO_DATA, target, text=title)
    return plots, targets


def tidied(plots: PlotCollection) -> PlotCollection:
    """Keep Matplotlib's titles and times from overlapping. The other backends see to that."""
    if plots.backend == "matplotlib":
        from matplotlib.category import StrCategoryLocator
        from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
        from matplotlib.ticker import MaxNLocator

        figure = plots.viz["figure"].item()
        figure.set_layout_engine("constrained")
        for axes in figure.axes:
            axes.tick_params(labelbottom=True)  # A shared axis would hide all but the lowest.
            if axes.get_legend_handles_labels()[0]:
                axes.legend(frameon=False)
            if isinstance(locator := axes.xaxis.get_major_locator(), AutoDateLocator):
                axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
            elif isinstance(locator, StrCategoryLocator):
                axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return plots


def time_values(index: pd.Index) -> np.ndarray:
    index = pd.Index(index.tolist())  # PyMC stores periods as plain objects.
    if isinstance(index, pd.TimedeltaIndex):
        return np.asarray(index / pd.Timedelta(days=1))
    return np.asarray(index.to_timestamp() if hasattr(index, "to_timestamp") else index)


def draw_bands(
    target: Any, x: np.ndarray, draws: xr.DataArray, probs: Sequence[float], color: str,
    alpha: float = 0.22, with_centre: bool = True, **legend: Any,
) -> None:  # fmt: skip
    samples = "chain", "draw"
    # The quantiles of an indicator are all 0 or 1, and would hide its probability.
    is_indicator = draws.isin([0, 1]).all()
    centre = (draws.mean(samples) if is_indicator else draws.median(samples)).values
    shade = {"color": color, "alpha": alpha}
    for prob in () if is_indicator else probs:
        low, high = draws.quantile([(1 - prob) / 2, (1 + prob) / 2], samples).values
        if len(x) > 1:
            visuals.fill_between_y(NO_DATA, target, x=x, y_bottom=low, y_top=high, **shade)
        else:  # At a single time a band has no width, and a line no length.
            visuals.line_xy(NO_DATA, target, x=x.repeat(2), y=np.r_[low, high], width=6, **shade)
    if with_centre and len(x) > 1:
        visuals.line_xy(NO_DATA, target, x=x, y=centre, color=color, width=1.2, **legend)
    elif with_centre:
        visuals.scatter_xy(NO_DATA, target, x=x, y=centre, color=color, size=16, **legend)
