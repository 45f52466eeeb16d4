"""What the inliers look like along every direction at once. All thresholds come from here (docs/algorithm.md)."""

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array, ArrayLike, Float

from jaxld._core.stats import chi_square_bound

LEVELS = (0.5, 0.35, 0.25, 0.15, 0.1, 0.05, 0.025, 0.01, 0.003, 0.0)
EVENTS = 5  # subsample, probes, subset means, norms and Lanczos share the failure probability equally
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
    """

    mass: Float[Array, ""]
    count: Float[Array, ""]
    rows: Float[Array, ""]
    surprise: Float[Array, ""]
    dim: int = eqx.field(static=True)
    heavy: bool = eqx.field(static=True, default=False)

    @classmethod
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
        return cls(mass, count, jnp.maximum(rows, count), surprise, dim, heavy)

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

    def margins(self) -> Float[Array, " levels"]:
        """Along any direction, at most a share `LEVELS[j]` of the inliers lie `margins[j]` beyond their mean.

        For Gaussian inliers this is calibrated, not proved, at every level but zero.
        """
        levels = jnp.asarray(LEVELS)
        if self.heavy:
            return jnp.minimum(jnp.sqrt(self._variance / levels), self.radius)
        # However many rows there are, measured classes keep some skew; the second term leaves room for it.
        slack = jnp.maximum(self._noise(self.dim), jnp.minimum(0.25 / jnp.sqrt(levels), 1.5))
        return jnp.minimum(slack - norm.ppf(levels), self.radius)

    def widest_radius(self) -> Array:
        """The radius above which a result is not `ok`: what a subset as wide as one cut's margins would get."""
        return 3 * (self.margins()[LEVELS.index(0.1)] + 1) / jnp.sqrt(self.mass)

    def variance_margins(self, dim: int) -> Float[Array, " levels"]:
        """`margins` for a function of variance 1 and any shape, chosen from a space of dimension `dim`."""
        levels = jnp.asarray(LEVELS)
        return jnp.sqrt((1 - levels) / levels) + self._noise(dim)

    def _noise(self, dim: int) -> Float[Array, " levels"]:
        return (dim**0.5 + jnp.sqrt(2 * self.surprise)) / jnp.sqrt(jnp.asarray(LEVELS) * self.count)

    @property
    def _outside(self) -> Array:
        """The chance that a heavy-tailed inlier lies beyond `radius`, by Markov's inequality."""
        return jnp.minimum(0.1, jnp.sqrt(self.dim * self.surprise / self.count))

    @property
    def _variance(self) -> Array:
        """The heavy-tailed core's second moment along any direction, by the matrix Bernstein inequality."""
        rate = self.radius**2 * (self.surprise + jnp.log(2 * self.dim)) / self.count
        return 1 + jnp.sqrt(2 * rate) + 2 * rate / 3
