"""The constants of warm-up, each with its reason. All are pure numbers: none reads a clock."""

import numpy as np

# The schedule

SHORTEST = 100
"""The fewest tuning draws that pay for more than a short search and some windows."""
PACE = 16
"""Estimates between two tuning draws, so that warm-up has usually ended by the last."""
MAX_MOVES = 100
"""The cap on `moves_per_draw="auto"`."""

# The start

START_ATTEMPTS, START_BUDGET = 200, 2 * 10**9
"""Points, and particle steps, that the search for a start may take before it gives an error."""
START_CANDIDATES = 6
"""The start is the best of this many, which keeps chains apart but out of hopeless places."""
START_PARTICLES = 128, 8192
"""At first and at most. Exact counts can need thousands even at the best θ."""
START_POINTS, START_DOUBLING = 16, 10
"""The count for independent groups, which need fewer, and the attempts after which it doubles."""
START_REACH = 256
"""How far the last attempts may lie from the start, in the unconstrained space."""
JITTERS, JITTER_LOSS = 4.0 ** -np.arange(8), 100
"""The widths to try, from PyMC's own down, until one loses less than this in log posterior."""

# The particles

COUNTS = np.unique([8, *(16 * np.round(2 ** np.arange(0, 10.7, 0.125)))]).astype(int)
"""The particle counts from which warm-up chooses: 8 to about 25,000."""
SEARCH_PARTICLES = 512
"""Far from the posterior no count would tame the noise, and the slope is steep enough without."""
RIVAL_PARTICLES = 256
"""With which the bootstrap filter is tried against a guide that is in use."""
SPARE_COST, SPARE_FACTOR = 100_000, 3
"""Rough nanoseconds of further particles, up to this factor, for a move that alone makes a draw.
Warm-up and PyMC cost several times that for each draw, and less noise makes it worth more."""
QUIET_GUIDE = 4
"""The variance, times the particles, under which a search begins with the start's guide."""
MOVE_OVERHEAD = 120_000
"""Rough nanoseconds that a move costs beside its filters, its share of storing a draw included."""
NOISE_POINTS = 8, 24
"""The fewest and the most at which noise is measured. A longer warm-up can afford more."""

# The search

FIRST_AXIS = 0.3
"""The first guess at every sd. One too small costs less than one too large."""
DAMPING, AXIS_FACTORS = 0.4, (0.025, 4.0)
"""The power of the misfit in curvature that rescales an axis, under ½ for noise, and the bounds."""
AT_WALL = 0.2, 0.7
"""The factor for an axis that meets Ẑ = 0: if its other end is low too, and if not."""
ZERO_NOISE = 10
"""The noise that an estimate of zero stands for, where another at the same θ was positive."""
DARING = 0.5
"""The log prior that a line search may give up. It doubles with each round, since early on one
parameter would go to any length to make up for the others."""
CLIFF = 12
"""A drop of so many times the median is no part of a quadratic: there a guide has failed."""
CURVED, CURVATURES = 0.1, (0.04, 100)
"""In units of the axes, the curvature that shows a top, and bounds on what one cloud can tell."""
BACKTRACKING = 1, 0.3, 0.1
"""The parts of a Newton step to try."""
LENIENCE, NOISY = 0.4, 3
"""How much noise matters to a search, beside a chain, and the noise at which it tunes again."""
CALM_ROUNDS, SETTLED_SHARE = (6, 2), 0.7
"""Rounds without gain that end a search, unless and if this share of blocks have their scales."""

# The peaks

MOST_SEARCHES = 6
"""A mixture has room for this many peaks."""
RAY = 2.5 * 1.5 ** np.arange(20)
"""The sds from a peak at which to look for others. With wider gaps a ray can step over one."""
FAR_STARTS, FAR = 4, 3.5
"""How many rays go through jittered starts, for peaks that differ in several coordinates, and
how wide that jitter is."""
ZOOM = (RAY[1] / RAY[0]) ** np.outer(0.5 ** np.arange(1, 6), [1, -1]).ravel()
"""Ever smaller steps along a ray, from its best point beyond a valley. A mode there can be thin."""
DEEPEST = 40
"""How far below a peak a point beyond a valley may be. Lower ones are mostly noise."""
NEGLIGIBLE = 12
"""The log mass, or log prior, below the best at which a place no longer matters."""

# The mixture, for a few parameters

FIRST_BATCH, FEWEST_BATCHES = 30, 3
"""A batch has so many estimates for each parameter and two more, or that part of the pool."""
FIT_DRAWS, NARROWING = 5, 0.8
"""The effective draws that a fit needs, counted likewise, and how it shrinks without them."""
RETUNES = 0, 5, 10
"""The batches after which the estimators are tuned again: each time the pool has grown fourfold."""
MOVING, EARLY_PARTICLES = 30, 256
"""The slowness at which any batch calls for a retune. Those and the first add none beyond this."""
EFFORT, MOST_EFFORT = 0.4, 24
"""Estimates for each tuning draw: so many for each that an effective sample takes, up to a cap."""
EXPLORING = 1.25
"""By which batches are wider than the fit, since one too wide mends sooner than one too narrow."""
TRIALS, OUTERMOST = 2, 3.5
"""The latest fits whose worst slowness counts, and the sds beyond which ranks hardly grow."""
CURVE_CAUTION = 2
"""By which a curved ridge prolongs warm-up, since it bends on beyond the draws."""
INDEPENDENT = 0.5, 0.96
"""Bounds on the share of independent draws. The walk frees a chain where the mixture is thin."""
LONE_MOVE = 3.2
"""The slowness up to which one move makes a draw. Being antithetic, it saves about half of that."""
HEALTHY = 0.6
"""The share of moves accepted above which groups' kept seeds can hardly have tilted the fit."""
LEAST_MASS = 1e-3
"""The share of the posterior that a default run would hardly visit."""
GUIDE_CHECKS, CHECK_PARTICLES = 12, 64
"""Points in a batch at which so many plain particles look for mass that the guide has missed."""
MISSED = 8, 2
"""It has if its log Ẑ is the first below what would matter, and theirs is within the second."""

# The surrogate, for many

MOST_TERMS = 4500
"""Of one quadratic: about 90 features that all act together. Its fit takes their cube in time."""
EXCESS, FEWEST = 1.3, 300
"""The estimates in a round: so many for each term of the quadratic, and no fewer than this."""
AFAR = 100
"""The mean squared slope, in the probed scales, from which a start needs quasi-Newton steps."""
MOST_ASCENTS, STALLED, BACKTRACKS = 500, 8, 10
"""Such steps in all, how many in a row must together gain too little, and the tries at each."""
MOST_STEPS, MOST_SHORT_STEPS = 20, 8
"""Newton steps, in all and on a diagonal quadratic, which can zigzag."""
STEP_TRIAL = 7
"""The estimates that test a step before a round is spent there."""
FLATTEST = 0.05
"""The least curvature of the quadratic, so that it has a peak."""
LEAST_CURVATURES = FLATTEST, 0.2, 0.7, 1.5, 1.5
"""For each try at a step, in units of the last round's. More would shrink it into the noise."""
PASSES, MOST_NEW, SIGNIFICANT = 4, 60, 2.5
"""Of the stepwise choice of higher monomials: its passes, how many each adds, and the t-value."""
SLIGHT = 2e-4
"""The variance of log Ẑ that a monomial must explain to be worth its time, however sure it is."""
WARPS = np.linspace(-1, 1, 21)
"""The Box–Cox powers that may take the skew out of a log scale."""
MARGIN = 0.3
"""Of the range of the correction over the estimates, by which its bounds lie further out."""
FLATTENING = 0.9
"""The power of the surrogate from which points are drawn, so that they reach into the tails."""
LEAN = 12
"""Trajectories in a row that are pushed the same way: enough for a slow scale to follow."""
TETHERS = 0.0, 0.1, 0.3, 1.0, 3.0
"""Precisions, in units of the pool's, that may be added to keep a round near what is known."""
TOGETHER = 0.5
"""The distance under which a round lies with the last: about 0.7 sd in each feature."""
GOOD_FIT = 0.1
"""The variance of the fit's own error at which more estimates are not worth their time."""
MOST_POOLED, OVERTIME = 16, 3
"""Estimates for each tuning draw, and by what factor more while rounds lie far apart."""
GOOD_SPREAD, ATTEMPTS = 1.0, 3
"""The sd of its errors above which a surrogate is refined again, and how often."""
WILD = 5.0
"""The sd of its errors from which a surrogate is taken to have a false peak."""
WARM_EXCESS = 2.2
"""The estimates for each term after a warm start, which spends none on getting there."""
BURN_IN = 80
"""True moves at the end, which take the chain from the surrogate posterior to the real one."""
CAUTION = 1.3
"""By which a chain is taken to be slower than it seems, since short runs seldom meet the tails."""
CHECKS = 60
"""Fresh draws from a surrogate posterior at which it is put to the test."""

# The surrogate, from gradients

TINY_STEP, BENDS = 0.01, (1e-6, 10)
"""The first step that measures a curvature, and the changes in log density that can be believed."""
LEAST_GAIN = 1, 0.05
"""That keeps an ascent going: so much, and so much more for each parameter."""
CLOUD = 8, 1.1
"""The gradients that fix the first quadratic: so many, and so many more for each feature."""
RESCALING = 1000
"""The gain for each parameter after which an ascent measures its scales again, and goes on."""
WINDOW_MOVES = 0.04, 0.04, 0.04, 0.06, 0.1, 0.16, 0.24, 0.4
"""The fewest in each window, for each tuning draw. A good surrogate ends them after three."""
FEWEST_MOVES = 20
"""However short the warm-up, since a window must adapt its kicks."""
DIRECTIONS = 50, 1.5
"""In which a window must take gradients: so many, and so many more for each feature."""
AGREEMENT, SLACK, KICKED_ACCEPTANCE = 0.72, 0.15, 0.7
"""The mean of exp(−|log ratio| / 2) that kicks aim for, by how much less suits moves that only
explore, and the acceptance that kicks then get.

Unlike the acceptance, the first is not flattered by a chain that is still climbing.
"""
MOST_KICKS = 150
"""In a trajectory. If more are called for, the gradients are not those of a smooth function."""
CLEARLY, MOST_MONOMIALS = 3.0, 1500
"""The t-value at which a higher monomial is tried, and how many are, as a fit takes their cube."""
SCALINGS = 4
"""The features that may scale the whole curvature."""
CLOSE_FIT, GOOD_ACCEPTANCE = 1.0, 0.6
"""The sd of a surrogate's errors at which it is put to the test, and what passes without kicks."""
TRUSTED = 0.5
"""The share of its worth that a move must keep, or else the other route is tried."""
KICKED_SHARE, KICKED_COST, SAFE_SPACING = 0.05, 0.15, 0.7
"""Some moves are kicked all the same, for tails that warm-up has not met: their greatest share of
the moves and of the time, and the longest time between their kicks."""

# The trajectories

LEAPFROG_ACCEPTANCE, TURNING = 0.8, 0.15
"""The shares of trajectories that should be accepted, and make a U-turn: only the longest."""
FIRST_TRAJECTORY = 0.3, 2.0
"""The step and the length to begin with. A normal posterior suits about 0.8 and 2."""
BATCH = 6
"""Trajectories between changes of the step."""
ROUND = 1.5
"""A direction whose variance is within this factor of what the coordinates' scales give is left."""
TRIAL_COST = 6e7
"""Rough nanoseconds that the trial of one length may take."""
LENGTHS, LENGTH_TRIAL, BRISK = 4, (300, 1000), 3
"""The lengths to try, the trajectories for each, and the slowness that ends the trial."""

# The windows, for the rest

WINDOWS = 0.05, 0.1, 0.15, 0.3, 0.4
"""Each one's share of the sweeps. Early ones are short, as their proposals are poor."""
MOST_SWEEPS = 30
"""For each tuning draw."""
WALK_ACCEPTANCE = 0.15
"""That the walk aims for. It is below the usual 0.23, since noise in Ẑ rejects some moves."""
SHORTEST_STEP = 0.2
"""Noise can cap the acceptance rate below any aim, and the step must not collapse then."""
PATIENCE = 40
"""Rejections in a row after which warm-up estimates again."""
