"""What the inliers look like along every direction at once. All thresholds come from here (docs/algorithm.md)."""

import dataclasses
import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, ArrayLike, Float

from jaxld._core.stage import with_standard_promotion
from jaxld._core.stats import chi_square_bound
from jaxld.multifilter.margins import distance_margin, linear_margin, lipschitz_margin, polynomial_margin

LEVELS = (0.5, 0.35, 0.25, 0.15, 0.1, 0.05, 0.025, 0.01, 0.003, 0.0)
MAX_DEGREE = 8
# The subsample, probes, subset means, norms, Lanczos, three kinds of margin and the recount may each fail.
EVENTS = 9
_GRID = 64  # subset means are bounded at this many sizes


class Tails(eqx.Module):
    """The inliers' concentration, in units of sigma.

    Attributes:
        mass: a lower bound on their weight.
        count: their effective number, which is at least `mass` over the largest weight.
        rows: an upper bound on their actual number.
        surprise: minus the logarithm of the probability with which one bound may fail.
        dim: their dimension.
        heavy: whether only their covariance is bounded. Otherwise they are Gaussian.
        linear: the margins that are proved for Gaussian inliers, on one side and on both. They take long to work out.
    """

    mass: Float[Array, ""]
    count: Float[Array, ""]
    rows: Float[Array, ""]
    surprise: Float[Array, ""]
    dim: int = eqx.field(static=True)
    heavy: bool = eqx.field(static=True, default=False)
    linear: Float[Array, "2 levels"] | None = None

    @classmethod
    @with_standard_promotion
    def of(
        cls,
        weight: Float[Array, " rows"],
        share: ArrayLike,
        dim: int,
        failure_probability: ArrayLike = 1e-3,
        *,
        step: ArrayLike = 0.0,
        heavy: bool = False,
    ) -> "Tails":
        """For inliers of weight `share` among rows that were drawn with probability weight / `step`."""
        surprise = jnp.log(EVENTS) - jnp.log(failure_probability)
        # Chernoff's bound for the draw, and an allowance for rounding in sums of weights.
        mass = jnp.maximum(share - jnp.sqrt(2 * surprise * share * step), 1e-3 * share) * (1 - 1e-3)
        count = jnp.maximum(mass / jnp.maximum(weight.max(), mass * 1e-9), 1)
        rows = jnp.minimum(mass / jnp.where(weight > 0, weight, jnp.inf).min() + 1, len(weight))
        tails = cls(mass, count, jnp.maximum(rows, count), surprise, dim, heavy)
        if heavy:
            return tails
        each, radius = surprise + math.log(2 * len(LEVELS)), tails.radius
        margin = functools.partial(linear_margin, count=count, dim=dim, surprise=each, largest=radius)
        linear = jax.vmap(margin)(
            jnp.tile(jnp.asarray(LEVELS[:-1]), 2), jnp.repeat(jnp.array([1.0, 2.0]), len(LEVELS) - 1)
        )
        return dataclasses.replace(tails, linear=jnp.append(linear.reshape(2, -1), jnp.full((2, 1), radius), axis=1))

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
        if self.heavy:
            noise = jnp.sqrt(self.dim / self.count) + self.radius * jnp.sqrt(
                2 * (self.surprise + jnp.log(2)) / self.count
            )
            by_complement = (jnp.sqrt(self._outside) + noise + jnp.sqrt(self._variance * (1 - kept))) / kept
            return jnp.where(kept > 0, jnp.minimum(jnp.sqrt(self._variance / kept), by_complement), jnp.inf)
        share = jnp.floor(jnp.minimum(kept, 1) * _GRID) / _GRID
        noise = (self.dim**0.5 + jnp.sqrt(2 * (self.surprise + jnp.log(_GRID)))) / jnp.sqrt(share * self.count)
        return jnp.where(share > 0, norm.pdf(norm.ppf(share)) / share + noise, jnp.inf)

    def scattered_shift(self, share: Array, directions: Array, choices: int) -> Array:
        """`shift` for a `share` of the inliers that are each projected on their own pick of so many `directions`.

        It holds for `choices` pairs of those two arguments at once.
        """
        if self.heavy:
            return jnp.sqrt(directions * self._variance / share)
        entropy = jnp.log(directions / share) + 1 + (self.surprise + math.log(choices)) / (share * self.count)
        return jnp.sqrt(2 * entropy) + jnp.sqrt(self.dim * directions / (share * self.count))

    def margins(self, sides: int = 1) -> Float[Array, " levels"]:
        """Along any direction, at most a share `LEVELS[j]` of the inliers lie `margins[j]` beyond their mean.

        With two `sides`, at most twice that share lie so far to either side.
        """
        levels = jnp.asarray(LEVELS)
        if self.linear is None:
            return jnp.minimum(jnp.sqrt(self._variance / levels), self.radius)
        # However many rows there are, measured classes keep some skew, and so get more room than Gaussians need.
        skewed = jnp.minimum(0.25 / jnp.sqrt(levels), 1.5) - norm.ppf(levels)
        return jnp.minimum(jnp.maximum(self.linear[sides - 1], skewed), self.radius)

    def distance_margins(self) -> Float[Array, " levels"]:
        """`margins` for the lifted distance from any point, to either side of a location that depends on the point."""
        if self.linear is None:
            return jnp.full(len(LEVELS), self.radius)
        # A level is shared out between the rows of unusual length and those that are far along one direction.
        spare = np.maximum(np.subtract.outer(LEVELS, LEVELS), 0, dtype=np.float32)
        across = lipschitz_margin(spare, self.count, self.surprise + math.log(spare.size))
        margins = distance_margin(across, jnp.broadcast_to(self.linear[0], spare.shape)).min(1)
        return jnp.minimum(jnp.maximum(margins, self.margins()), 2 * self.radius)

    def variance_margins(self, dim: int) -> Float[Array, " levels"]:
        """`margins` for a function of variance 1 and any shape, chosen from a space of dimension `dim`."""
        surprise = self.surprise + math.log(MAX_DEGREE * len(LEVELS))
        return polynomial_margin(jnp.asarray(LEVELS), self.count, dim, surprise)

    def lenient_margins(self) -> Float[Array, " levels"]:
        """About what a class of any shape needs. They only ever widen proved margins, and so need no proof."""
        levels, noise = jnp.asarray(LEVELS), self.dim**0.5 + jnp.sqrt(2 * self.surprise)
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
