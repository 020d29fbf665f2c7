"""The README, the manual, the examples and the notebooks all run, and give sensible results."""

import inspect
import itertools
import logging
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import matplotlib
import nbformat
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from matplotlib import pyplot
from scipy.stats import binom, multivariate_normal, poisson
from truth import kalman

import pymc_pmmh

matplotlib.use("Agg")
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def near(draws, value, within):
    return abs(float(draws.mean()) - value) < within


def summed_over_paths(counts, stay):
    """The log likelihood of the hidden Markov model in methods.md."""
    paths = np.array(list(itertools.product([0, 1], repeat=len(counts))))
    prior = 0.5 * np.where(np.diff(paths) == 0, stay, 1 - stay).prod(axis=1)
    return np.log(prior @ poisson.pmf(counts, 1 + 6 * paths).prod(axis=1))


def colony(deaths, risk):
    """The log likelihood of the exactly observed deaths in recipes.md."""
    sizes = np.arange(80)
    belief = poisson.pmf(sizes, 15)
    for died in deaths[1:]:
        belief = (
            belief * binom.pmf(died, sizes, risk) @ poisson.pmf(sizes - sizes[:, None] + died, 2)
        )
    return np.log(belief.sum())


@pytest.fixture
def reduced(tmp_path, monkeypatch):
    """Short chains in one process, in an empty folder."""
    sample = pm.sample

    def short(draws=300, **options):
        defaults = {"tune": 150, "chains": 2, "cores": 1, "progressbar": False}
        return sample(draws, **defaults | options)

    monkeypatch.setattr(pm, "sample", short)
    monkeypatch.setenv("PMMH_DRAWS", "200")
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


def run(cells, name):
    namespace = {"__name__": "__main__"}
    for cell in cells:
        exec(compile(cell, name, "exec"), namespace)
    return namespace


# Expressions that must be true in a page's namespace once its code has run.
RESULTS = {
    "README": ["idata.posterior.h[..., 120:].mean() > idata.posterior.h[..., :80].mean() + 2"],
    "tutorial": [
        "near(idata.posterior.memory, 0.86, 0.02) and near(growing.posterior.growth, 0.15, 0.02)",
        "past.caught.count() == 145 and 134 <= next_month['within'] <= 141",
        "two_years['over median'] >= 19 and with_trend['over median'] <= 16",
        "held_out.caught.count() == 22 and with_trend['within'] >= 21",
        "45 < future.predictions.caught.sel(date='2001-07-01').median() < 75",
    ],
    "models": [
        "-9 < log_z < -4 and -30 < epidemic_log_z < -12 and -12 < towns_log_z < -6",
        "-9 < trend_log_z < -4 and -12 < births_log_z < -7",
    ],
    "recipes": [
        "abs(colony_log_z - colony(deaths, 0.15)) < 0.1",
        "np.isclose(stepped_log_z, normal([0, 1, 1.325, 2.075], 0.04 * np.eye(4)"
        " + 0.01 * np.minimum.outer([0, 2, 3, 6], [0, 2, 3, 6])).logpdf([0, 1.1, 1.3, 2]))",
        "all(counted.path_x_weekly == counted.path_x_daily.data.reshape(2, 7).cumsum(1).ravel())",
        "np.isclose(filled_log_z, kalman(y[1:], 0.14, 0.25, 0.7, 0.25, 1, 0))",
    ],
    "jumps": ["-25 < log_z < -10", "-14 < ponds_log_z < -4"],
    "sampler": ["all(f'`{name}`' in text for name in idata.sample_stats.data_vars)"],
    "likelihood": [
        "(held.path == idata.posterior.x[0, 10]).all()",
        "run.log_z_hat == log_z",
        "all(f'`{name}`' in text for name in run.data_vars)",
        "best.log_likelihood > max(profile) and abs(best.point['sigma'] - 0.2) < 0.07",
    ],
    "methods": [
        "spread == 0",
        "abs(loglik({'stay': 0.8}) - summed_over_paths(counts, 0.8)) < 1e-9",
    ],
    "effects": [
        "near(idata.posterior.mu, 4.4, 1) and near(idata.posterior.tau, 3.6, 1)",
        "near(by_level.posterior.sd[..., 1], 0.5, 0.2)",
    ],
    "custom": [
        "all(near(fit.posterior.mu, 4.4, 1) for fit in [by_estimator, by_proposal])",
        "all(near(fit.posterior.tau, 3.6, 1) for fit in [by_estimator, by_proposal])",
        "abs(log_z - pm.logp(pm.Normal.dist(4, np.hypot(3, errors)), scores).eval().sum()) < 0.3",
        "np.isfinite(process_log_z)",
    ],
    "comparison": [
        "by_evidence.index[0] == by_prediction.index[0] == 'walk'",
        "sensitivity.prior.item() < 0.05 < sensitivity.likelihood.item()",
        "by_group.n_data_points == 20",
    ],
    "forecasts": [
        "np.allclose(expected, [20, 40, 20], rtol=0.25)",
        "sales_lost.min() >= 0 and 30 < sales_lost.mean() < 65",
        "near(next_year.predictions.log_sales, np.log(sold).mean(), 0.15)",
        "expected.month[0] == np.datetime64('2024-01-01')",
    ],
    "diagnosing": [
        "0 < verdict.noise.max() < 2",
        "verdict.hard_times == []",
        "len(summary) == 1",
        "breaches.size == 20 and breaches.sum() <= 3",
        "verdict.summary[0].partition('; ')[2].startswith('no Kalman filter')",
        "verdict.summary[0].partition('; ')[2] in text",
    ],
    "long-runs": [
        "idata.posterior.sizes['draw'] == TOTAL",
        "(on_cluster.posterior.sigma == idata.posterior.sigma[:, :200]).all()",
    ],
    "coming-from": ["max(profile, key=profile.get) == 3.8"],
    "architecture": ["-4.5 < log_z < -2.7"],
}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.stem)
def test_page(page, reduced):
    namespace = run(blocks(page), page.name) | {"near": near, "text": page.read_text("utf-8")}
    namespace |= {"summed_over_paths": summed_over_paths, "colony": colony, "kalman": kalman}
    namespace["normal"] = multivariate_normal
    for claim in RESULTS.get(page.stem, []):
        assert eval(claim, namespace), claim


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub("[?']", "", own).lower().replace(" ", "-") for own in headings]


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


def test_the_links_of_the_architecture_to_the_code_are_true():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    folders = [ROOT, ROOT / "pymc_pmmh", *(ROOT / "pymc_pmmh").iterdir()]
    assert named
    assert [name for name in named if not any((own / name).exists() for own in folders)] == []


@pytest.mark.parametrize("name", pymc_pmmh.__all__)
def test_the_api_page_has_each_signature(name):
    page, function = (ROOT / "docs/api.md").read_text("utf-8"), getattr(pymc_pmmh, name)
    [listed] = re.findall(rf"^\| `{name}\((.*?)\)`", page, re.MULTILINE)
    actual = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    assert re.findall(r"\w+", listed) == [key for key in actual.parameters if key != "self"]


@pytest.mark.parametrize(
    ("name", "parameter", "low", "high"),
    [
        ("volatility", "rho", 0.93, 0.99),
        ("influenza", "R0", 3.5, 4.3),
        ("eyam", "gamma", 3.1, 3.35),
        ("population", "sigma", 0.13, 0.23),
        ("mixed_model", "sigma", 0.6, 0.9),
    ],
)
def test_script(name, parameter, low, high, reduced, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    [mean] = re.findall(rf"^{parameter} +(\S+)", capsys.readouterr().out, re.MULTILINE)
    assert low < float(mean) < high
    assert Path(f"{name}.png").exists() == (name not in ("eyam", "mixed_model"))


@pytest.mark.parametrize(
    ("name", "claim"),
    [
        ("volatility", "by_evidence.se.max() < 0.2 and np.ptp(by_prediction.elpd) < 10"),
        ("influenza", "120 < table[0.5][9] < 220 and 60 < -boys_spared[0.5].diff().iloc[1] < 200"),
        ("mixed_model", "comparison.index[0] == 'by period'"),
    ],
)
def test_notebook(name, claim, reduced):
    path = ROOT / f"examples/{name}.ipynb"
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in cells), "it must be stored with its output"
    assert path.stat().st_size < 400_000
    logger = logging.getLogger("pymc")
    level = logger.level
    try:
        assert eval(claim, run([cell.source for cell in cells], path.name))
    finally:
        logger.setLevel(level)


def test_a_killed_run_goes_on_from_its_last_save(tmp_path):
    script, saved = blocks(ROOT / "docs/long-runs.md")[1], tmp_path / "fit.nc"
    script = script.replace("random_seed=1)", "random_seed=1, cores=1, progressbar=False)")

    def command(total):
        return [sys.executable, "-c", script.replace("200, 1000", f"200, {total}")]

    with subprocess.Popen(command(10**9), cwd=tmp_path) as process:
        try:
            deadline = time.monotonic() + 200
            # A partial file beside a whole one means that a later save is under way.
            while not (saved.exists() and saved.with_suffix(".partial").exists()):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.002)
        finally:
            process.kill()
    before = xr.load_datatree(saved).posterior
    done = before.sizes["draw"]
    assert done % 200 == 0

    subprocess.run(command(done + 200), cwd=tmp_path, check=True, timeout=200)
    after = xr.load_datatree(saved).posterior
    np.testing.assert_array_equal(after.draw, range(done + 200))
    np.testing.assert_array_equal(after.x[:, :done], before.x)
    assert near(after.sigma[:, done:], float(before.sigma.mean()), 0.1)
