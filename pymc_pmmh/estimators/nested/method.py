"""The estimator of nested effects, compiled for one system."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pymc_pmmh.compiler.expressions import apply, fold, switch
from pymc_pmmh.compiler.nested import NestedSystem
from pymc_pmmh.compiler.program import Outputs, Program
from pymc_pmmh.compiler.transitions import Transition
from pymc_pmmh.estimators.loop import LOOK_AHEAD, PROPAGATE, WEIGH
from pymc_pmmh.estimators.nested.anchor import learn_anchor
from pymc_pmmh.estimators.nested.sampling import Walk
from pymc_pmmh.estimators.nested.workspace import NestedSampler
from pymc_pmmh.estimators.plan import Calls, make_plan, weighted
from pymc_pmmh.estimators.protocol import Method, Settings, Workspace
from pymc_pmmh.estimators.shares import shared
from pymc_pmmh.estimators.twisted.transitions import count_sites, noise_free
from pymc_pmmh.model.layout import Layout

MAX_NOISES = 30
"""On one path through a tree. The guide's stencil has their square in points."""


class _Compiled(NamedTuple):
    program: Program
    walk: Walk
    rows: int
    calls: list[Calls]


class Nested:
    """The bootstrap method draws from the prior, and the twisted one from a Laplace guide."""

    is_smooth = True
    derivatives = None

    def __init__(self, system: NestedSystem, may_guide: bool, threads: int = 1) -> None:
        layout = system.layout
        self.layout: Layout | None = layout
        self.name, self.units, self.readers = layout.name, layout.units, system.readers
        self._system, self._threads = system, threads
        noises = sum(own.noises for own in system.steerable)
        may_guide &= not any(own.has_user_guide for own in layout.latents)
        is_guided = may_guide and 0 < noises <= MAX_NOISES
        self.methods = [Method.TWISTED] * is_guided + [Method.BOOTSTRAP]
        too_many = f"no guide, as it takes at most {MAX_NOISES} effects that lie within each other"
        self.obstacles = [too_many] * (noises > MAX_NOISES)

    @cached_property
    def _plain(self) -> _Compiled:
        return _compile(self._system, self._system.draws, False)

    @cached_property
    def _guided(self) -> _Compiled:
        return _compile(self._system, self._system.steerable, True)

    def _compiled(self, method: Method) -> _Compiled:
        return self._guided if method == Method.TWISTED else self._plain

    def workspace(self, settings: Settings) -> Workspace:
        cost = self.cost(settings.method)
        return shared(self._sampler, settings, self._system, cost, self._threads)

    def _sampler(self, settings: Settings) -> NestedSampler:
        program, walk, rows, _ = self._compiled(settings.method)
        return NestedSampler(self._system.layout, program, walk, rows, settings)

    def learn(self, method: Method, theta: np.ndarray, particles: int) -> Settings | None:
        if method != Method.TWISTED:
            return Settings(particles)
        anchor = learn_anchor(self._sampler, self._guided.walk, self._system.layout, theta)
        return Settings(particles, method, anchor)

    def cost(self, method: Method) -> tuple[float, float]:
        _, walk, _, calls = self._compiled(method)
        is_guided, noises = method == Method.TWISTED, walk.first_noise[-1]
        work = 1.5 + (2.4 + is_guided) * np.diff(walk.first_noise)[walk.variable]
        for own in calls:
            np.add.at(work, own.steps, own.kernel.cost * (own.stage != LOOK_AHEAD))
        fixed = 200.0 * len(work) + 60 * sum(len(own.steps) for own in calls)
        fixed += is_guided * (fixed / 2 + work.sum() * noises * (noises + 1))
        # A level has several times fewer particles than the next.
        each = work @ 6.0 ** (walk.depth[:-1] - walk.depth.max())
        # Warm-up takes variance to fall as 1 / N. On a lattice it falls at least as 1 / N², so
        # there a further particle does the work of two.
        return fixed, each / (1 + is_guided)

    @property
    def simulate(self) -> NoReturn:
        raise NotImplementedError

    def continued(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError


def _compile(system: NestedSystem, draws: Sequence[Transition], is_guided: bool) -> _Compiled:
    layout, trees, size = system.layout, system.forest, system.layout.size
    first_row = list(accumulate((len(own.state) for own in draws), initial=0))
    first_noise = list(accumulate((own.noises for own in draws), initial=0))
    zeros = size + 1 + first_noise[-1]  # From this row on, for the counts of a noise-free draw.
    jobs: list[tuple[int, np.ndarray, Outputs]] = []
    for own, steps, start in zip(draws, trees.steps, first_row, strict=False):
        is_invalid = fold("or", [apply("isnan", value) for value in own.state])
        drawn = dict(enumerate(own.state, start)) | weighted(switch(is_invalid, np.nan, 0), size)
        jobs.append((PROPAGATE, steps, drawn))
        if weight := weighted(own.log_weight, size):
            jobs.append((PROPAGATE, steps, weight))
        if is_guided:
            jobs.append((LOOK_AHEAD, steps, dict(enumerate(noise_free(own, zeros), start))))
    jobs += [(WEIGH, steps, weighted(density, size)) for steps, density in system.densities]
    program = Program(system.environment, [outputs for *_, outputs in jobs], layout.name)
    calls = [Calls(*job[:2], kernel) for job, kernel in zip(jobs, program.kernels, strict=True)]

    depth = trees.depths[trees.variable]
    order, inherits = np.argsort(depth, kind="stable"), trees.parent < 0
    kinds = np.stack([trees.parent, trees.variable])[:, order]
    inherits[order[1:]] |= np.diff(kinds).any(axis=0)
    walk = Walk(
        make_plan(layout, calls), trees.variable, np.r_[trees.parent, -1], np.r_[depth, 0],
        inherits, np.array(first_row), np.array(first_noise),
    )  # fmt: skip
    rows = zeros + is_guided * max(len(count_sites(own)) for own in draws) + 1
    return _Compiled(program, walk, rows, calls)
