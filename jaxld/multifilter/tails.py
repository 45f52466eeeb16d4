"""How far the inliers can stray from their mean, along every direction at once.

Every threshold of the multifilters comes from here. docs/algorithm.md derives them.
"""

import dataclasses
import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy.special import ndtri

from jaxld._core.stage import stage
from jaxld._core.stats import chi_square_bound, subset_mean_bound
from jaxld.multifilter.margins import LEVELS, distance_margin, linear_margins, lipschitz_margin, polynomial_margin

MAX_DEGREE = 8
# These may each fail: the sample, the probes, subset means, norms, Lanczos, three kinds of margin, and the Voronoi
# certificate's count of unusual inliers, its density test and its bound on all splits.
EVENTS = 11
# However many rows there are, measured classes keep some skew. So no margin is taken below these.
_LEAST_MARGINS = tuple(min(0.25 / level**0.5, 1.5) - ndtri(level) if level else np.inf for level in LEVELS)


class Tails(eqx.Module):
    """The inliers' concentration, in units of sigma.

    Attributes:
        mass: a lower bound on their weight.
        count: their effective number, which is at least `mass` over the largest weight.
        rows: an upper bound on their actual number.
        surprise: log(1 / delta), where delta is the probability with which one bound may fail.
        dim: their dimension.
        heavy: whether only their covariance is bounded. Otherwise they are Gaussian.
        linear: the margins that are proved for Gaussian inliers, on one side and on both.
    """

    mass: Float[Array, ""]
    count: Float[Array, ""]
    rows: Float[Array, ""]
    surprise: Float[Array, ""]
    dim: Float[Array, ""]
    heavy: bool = eqx.field(static=True, default=False)
    linear: Float[Array, "2 levels"] | None = None

    @classmethod
    def of(
        cls,
        weight: Float[Array, " rows"],
        share: ArrayLike,
        dim: int,
        failure_probability: float = 1e-3,
        *,
        step: ArrayLike = 0.0,
        heavy: bool = False,
    ) -> "Tails":
        """For inliers of weight `share` among rows that were drawn with probability weight / `step`."""
        log_inv_delta = math.log(EVENTS / failure_probability)
        tails = cls(*_sizes(weight, share, step, log_inv_delta, dim), heavy)
        if heavy:
            return tails
        linear = linear_margins(tails.count, len(weight), dim, log_inv_delta + math.log(2 * len(LEVELS)))
        return dataclasses.replace(tails, linear=linear)

    @property
    def core(self) -> Array:
        """The share of the inliers that lie within `radius` of their mean."""
        if not self.heavy:
            return jnp.ones(())
        rate = self.surprise / self.count
        share = 1 - self._outside - jnp.sqrt(2 * self._outside * rate) - 2 * rate / 3
        return jnp.where(share >= 1 / 16, share, 0)  # NaiveClustering's probes could miss a smaller one

    @property
    def radius(self) -> Array:
        if self.heavy:
            return jnp.sqrt(self.dim / self._outside)
        return jnp.sqrt(chi_square_bound(self.dim, self.surprise + jnp.log(2 * self.rows)))

    @property
    def reach(self) -> Array:
        """The core lies within this distance of a random one of its members."""
        return self.radius * (2 if self.heavy else 2**0.5)

    def shift(self, kept: Array) -> Array:
        """How far the average of any share `kept` of the inliers can lie from their true mean."""
        if not self.heavy:
            return subset_mean_bound(kept, self.count, self.dim, self.surprise)
        deviation = self.radius * jnp.sqrt(2 * (self.surprise + jnp.log(2)) / self.count)
        core_error = jnp.sqrt(self._outside) + jnp.sqrt(self.dim / self.count) + deviation
        by_complement = (core_error + jnp.sqrt(self._variance * (1 - kept))) / kept
        return jnp.where(kept > 0, jnp.minimum(jnp.sqrt(self._variance / kept), by_complement), jnp.inf)

    def margins(self, sides: int = 1) -> Float[Array, " levels"]:
        """Along any direction, at most a share `LEVELS[j]` of the inliers lie `margins[j]` beyond their mean.

        With two `sides`, at most twice that share lie so far to either side.
        """
        if self.linear is None:
            return jnp.minimum(jnp.sqrt(self._variance / jnp.asarray(LEVELS)), self.radius)
        return jnp.minimum(jnp.maximum(self.linear[sides - 1], jnp.asarray(np.array(_LEAST_MARGINS))), self.radius)

    def distance_margins(self) -> Float[Array, " levels"]:
        """`margins` for the ball filter's distance from any point, to either side of a location that depends on it."""
        if self.linear is None:
            return jnp.full(len(LEVELS), self.radius)
        # A level is shared out between the rows of unusual length and those that are far along one direction.
        spare = np.maximum(np.subtract.outer(LEVELS, LEVELS), 0, dtype=np.float32)
        across = lipschitz_margin(spare, self.count, self.surprise + math.log(spare.size))
        along = jnp.broadcast_to(jnp.minimum(self.linear[0], self.radius), spare.shape)
        margins = distance_margin(across, along).min(1)
        return jnp.minimum(jnp.maximum(margins, self.margins()), 2 * self.radius)

    def variance_margins(self, dim: ArrayLike) -> Float[Array, " levels"]:
        """`margins` for a function of variance 1 and any shape, chosen from a space of dimension `dim`."""
        log_inv_delta = self.surprise + math.log(MAX_DEGREE * len(LEVELS))
        return polynomial_margin(jnp.asarray(LEVELS), self.count, dim, log_inv_delta)

    def lenient_margins(self) -> Float[Array, " levels"]:
        """About what a class of any shape needs. They only ever widen proved margins, and so need no proof."""
        levels, noise = jnp.asarray(LEVELS), jnp.sqrt(self.dim) + jnp.sqrt(2 * self.surprise)
        return jnp.sqrt((1 - levels) / levels) + noise / jnp.sqrt(levels * self.count)

    def widest_radius(self) -> Array:
        """The radius above which a result is not `ok`: what a subset as wide as one cut's margins would get."""
        return 3 * (self.margins()[LEVELS.index(0.1)] + 1) / jnp.sqrt(self.mass)

    @property
    def _outside(self) -> Array:
        """The chance that a heavy-tailed inlier lies beyond `radius`, by Markov's inequality."""
        return jnp.minimum(0.1, jnp.sqrt(self.dim * self.surprise / self.count))

    @property
    def _variance(self) -> Array:
        """The heavy-tailed core's second moment along any direction, by the matrix Bernstein inequality."""
        rate = self.radius**2 * (self.surprise + jnp.log(2 * self.dim)) / self.count
        return 1 + jnp.sqrt(2 * rate) + 2 * rate / 3


@stage()
def _sizes(
    weight: Float[Array, " rows"], share: ArrayLike, step: ArrayLike, log_inv_delta: ArrayLike, dim: ArrayLike
) -> tuple[Array, Array, Array, Array, Array]:
    """The first five fields of `Tails`."""
    sampled = share - jnp.sqrt(2 * log_inv_delta * share * step)  # Chernoff's bound for the draw
    mass = jnp.maximum(sampled, 1e-3 * share) * (1 - 1e-3)  # less an allowance for rounding in sums of weights
    count = jnp.maximum(mass / jnp.maximum(weight.max(), mass * 1e-9), 1)
    rows = jnp.minimum(mass / jnp.where(weight > 0, weight, jnp.inf).min() + 1, len(weight))
    return mass, count, jnp.maximum(rows, count), jnp.asarray(log_inv_delta, float), jnp.asarray(dim, float)
