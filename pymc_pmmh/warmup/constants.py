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

# The particles

COUNTS = np.unique([8, *(16 * np.round(2 ** np.arange(0, 10.7, 0.125)))]).astype(int)
"""The particle counts from which warm-up chooses: 8 to about 25,000."""
SEARCH_PARTICLES = 512
"""Far from the posterior no count would tame the noise, and the slope is steep enough without."""
RIVAL_PARTICLES = 256
"""With which the bootstrap filter is tried against a guide that is in use."""
MOVE_OVERHEAD = 120_000
"""Rough nanoseconds that a move costs beside its filters, its share of storing a draw included."""
NOISE_POINTS = 8, 24
"""The fewest and the most at which noise is measured. A longer warm-up can afford more."""

# The peaks

MOST_SEARCHES = 6
"""A mixture has room for this many peaks."""
RAY = 2.5 * 1.5 ** np.arange(16)
"""The sds from a peak at which to look for others. With wider gaps a ray can step over one."""
FAR_STARTS, FAR = 4, 3.5
"""How many rays go through jittered starts, for peaks that differ in several coordinates, and
how wide that jitter is."""
DEEPEST = 40
"""How far below a peak a point beyond a valley may be. Lower ones are mostly noise."""
NEGLIGIBLE = 12
"""The log mass, or log prior, below the best at which a place no longer matters."""

# The mixture, for a few parameters

EFFORT, MOST_EFFORT = 0.4, 24
"""Estimates for each tuning draw: so many for each that an effective sample takes, up to a cap."""
EXPLORING = 1.25
"""By which batches are wider than the fit, since one too wide mends sooner than one too narrow."""
SKEWED, TAIL_CAUTION = 1.0, 3
"""The skewness of a long tail, as of the log of a scale that may be zero, and by what factor it
prolongs warm-up. Such tails often bend, and a chain sticks in what the fit has missed of them."""
SCALES = 0.82, 0.9, 1.0, 1.15
"""Of the last fit, from which to choose: Student-t components overshoot light tails."""
CANDIDATES, DEFENCE = 150, 0.1
"""Components from which least squares choose, and the weight left to one that spans all draws."""
ANTITHETIC = 0.7
"""What landing across the centre gains in one dimension, if every move is accepted."""
HEALTHY = 0.6
"""The share of moves accepted above which groups' kept seeds can hardly have tilted the fit."""
LEAST_MASS = 1e-3
"""The share of the posterior that a default run would hardly visit."""
GUIDE_CHECKS = 12
"""Points in a batch at which plain particles look for mass that the guide has missed."""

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
WARM_EXCESS = 2.2
"""The estimates for each term after a warm start, which spends none on getting there."""
BURN_IN = 80
"""True moves at the end, which take the chain from the surrogate posterior to the real one."""
CAUTION = 1.3
"""By which a chain is taken to be slower than it seems, since short runs seldom meet the tails."""

CHECKS = 60
"""Fresh draws from a surrogate posterior at which it is put to the test."""

# The surrogate, from gradients

RESCALING = 1000
"""The gain for each parameter after which an ascent measures its scales again, and goes on."""
WINDOW_MOVES = 0.04, 0.04, 0.04, 0.06, 0.1, 0.16, 0.24, 0.4
"""The fewest in each window, for each tuning draw. A good surrogate ends them after three."""
FEWEST_MOVES = 20
"""However short the warm-up, since a window must adapt its kicks."""
DIRECTIONS = 50, 1.5
"""In which a window must take gradients: so many, and so many more for each feature."""
KICKED_AGREEMENT, KICKED_ACCEPTANCE = 0.72, 0.7
"""The mean of exp(−|log ratio| / 2) that kicks aim for, and the acceptance that this gives.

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
