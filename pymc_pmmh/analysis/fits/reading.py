"""Reading a fit as it stands: it may have been sorted, sliced, or killed while it ran."""

import numpy as np
import pandas as pd
import xarray as xr

from pymc_pmmh import stats as stored


def read_stats(idata: xr.DataTree) -> xr.Dataset:
    """PMMH's stats under their own names, for the draws that every chain has completed."""
    if "sample_stats" not in getattr(idata, "children", ()):
        raise TypeError(
            "This needs the result of `pm.sample(step=PMMH())`, with its `sample_stats`."
        )
    stats = idata["sample_stats"].to_dataset()
    stats = stats.rename({name: name.removeprefix("sampler_0__") for name in stats.data_vars})
    if "made_by" in stats and (stats["format"] > stored.FORMAT).any():
        raise ValueError(
            f"This fit has a later format than this version reads. It was made by "
            f"{stats['made_by'].values.flat[0]}: upgrade pymc_pmmh."
        )
    if "u_theta" not in stats:
        raise ValueError("This fit has no PMMH stats: it was not sampled with `step=PMMH()`.")
    if not {"chain", "draw"} <= set(stats.dims):
        raise ValueError("This fit has lost a dim. Select with a list, as in `sel(chain=[0])`.")
    # The store of a killed run still holds its warm-up, and has room for draws never made. The kill
    # may also have come between two stats of a draw, of which `format` is written last.
    made = (stats["moves"] > 0) & (stats.get("format", 1) > 0) & ~stats.get("in_warmup", np.False_)
    if "_sampling_state" in idata:
        made &= stats["draw"] < idata["_sampling_state"]["draw_idx"]
    wanted = [name for name in stats.data_vars if not name.startswith(("warning", "in_warmup"))]
    stats = stats[wanted].isel(draw=made.all("chain").values).transpose("chain", "draw", ...)
    for dim in ("chain", "draw"):  # Draws may have been dropped from the posterior alone.
        if "posterior" in idata and dim in idata["posterior"].coords:
            stats = stats.isel({dim: np.isin(stats[dim], idata["posterior"][dim])})
    if not stats["moves"].size:
        raise ValueError("This fit has no draws: it was stopped before the end of warm-up.")
    return (stats.sortby("draw") if stats.indexes["draw"].is_unique else stats).load()


def by_label(values: xr.DataArray, labels: list[tuple[str, pd.Index]]) -> xr.DataArray:
    """A variable with these dims and labels, in this order."""
    dims = tuple(dim for dim, _ in labels)
    if set(values.dims) != set(dims):
        raise ValueError(
            f"'{values.name}' has the dims {values.dims} in the fit, but needs {dims}. "
            "Pass the whole fit."
        )
    for dim, wanted in labels:
        found = values.get_index(dim)
        if found.equals(wanted):
            continue
        if not found.is_unique:
            raise ValueError(f"The labels of '{dim}' repeat, so the fit must keep their order.")
        positions = found.get_indexer(wanted)
        if len(missing := wanted[positions < 0]):
            raise ValueError(
                f"The fit's '{values.name}' lacks {len(missing)} of the model's {len(wanted)} "
                f"labels along '{dim}', such as {missing.tolist()[-1]!r}. It was cut short, or has "
                "other coords. Pass the whole fit, and select from the result."
            )
        values = values.isel({dim: positions})
    return values if values.dims == dims else values.transpose(*dims)
