"""The pair (T, alpha) that every multifilter takes, and the cut that it answers with."""

import enum

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxld._core.linalg import safe_divide
from jaxld._core.noise import choose_rows
from jaxld._core.stage import with_standard_promotion
from jaxld._core.stats import average
from jaxld.multifilter.tails import Tails


class Verdict(enum.IntEnum):
    """A multifilter's answer. YES: nothing is worth cutting. NO: the inliers are not in these rows."""

    YES = 0
    NO = 1
    FILTER = 2
    SPLIT = 3


class Stage(enum.IntEnum):
    """Which routine gave a verdict, in the order in which they are tried."""

    BALL = 0
    BASIC = 1
    QUADRATIC = 2
    MULTILINEAR = 3
    HARMONIC = 4


class Subset(eqx.Module):
    """Rows about their own mean, in units of sigma, presumed to hold a share `kept` of the inliers."""

    y: Float[Array, "rows dim"]
    weight: Float[Array, " rows"]  # zero for rows outside the subset
    mean: Float[Array, " dim"]
    kept: Float[Array, ""]
    tails: Tails

    @classmethod
    @with_standard_promotion
    def of(cls, x: Array, weight: Array, sigma: ArrayLike, kept: ArrayLike, tails: Tails) -> "Subset":
        mean = average(x, weight)
        return cls(jnp.where(weight[:, None] > 0, x - mean, 0) / sigma, weight, mean, jnp.asarray(kept), tails)

    @property
    def shares(self) -> Float[Array, " rows"]:
        return safe_divide(self.weight, self.weight.sum())

    @property
    def odds(self) -> Float[Array, ""]:
        return junk_odds(self.weight.sum(), self.kept * self.tails.mass)

    def pilot(self, key: PRNGKeyArray) -> Float[Array, "pilot dim"]:
        """A few random rows, from which to guess directions."""
        return self.y[choose_rows(self.weight, min(2048, len(self.y)), key)]


def junk_odds(mass: Array, inlier_mass: Array) -> Array:
    """(1 - alpha) / alpha for rows of weight `mass`."""
    return jnp.maximum(mass / jnp.maximum(inlier_mass, 1e-20) - 1, 0)


class Cut(eqx.Module):
    """A verdict and its two children, of which a FILTER uses the first.

    If the subset held the inliers, then some child `c` holds a share `kept[c]` of them, and their location along the
    function that was cut lies in `feasible[c]`. For a linear function, `direction` is its unit vector; else zero.
    """

    verdict: Int[Array, ""]
    stage: Int[Array, ""]
    keep: Bool[Array, "2 rows"]
    kept: Float[Array, "2"]
    feasible: Float[Array, "2 2"]
    direction: Float[Array, " dim"]
    gain: Float[Array, ""]  # the share by which the radius should fall

    def otherwise(self, other: "Cut") -> "Cut":
        """This cut, or `other` if this one says YES."""
        return self._unless(self.verdict == Verdict.YES, other)

    def or_better(self, other: "Cut") -> "Cut":
        """This cut, or `other` if that promises clearly more."""
        return self._unless(other.gain > 1.1 * self.gain, other)

    def _unless(self, condition: Bool[Array, ""], other: "Cut") -> "Cut":
        return jax.tree.map(lambda mine, theirs: jnp.where(condition, theirs, mine), self, other)
