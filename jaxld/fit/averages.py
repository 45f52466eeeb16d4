"""The last pass: each group's moments over all of the caller's rows. Derivatives flow through here alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxld._core.blocks import sum_by_label, sum_rows
from jaxld._core.linalg import divide, peak, squared_norm
from jaxld._core.rows import Rows
from jaxld._core.sample import Frame
from jaxld._core.stage import stage
from jaxld.fit.gaussians import Gaussians

SHARERS = 3  # a row is shared among its likeliest groups: given to one alone, it would push overlapping means apart


class Averages(NamedTuple):
    """In the caller's columns and working units."""

    means: Float[Array, "slots dim"]
    variances: Float[Array, " slots"]  # per coordinate
    mass: Float[Array, " slots"]

    def pooled(self, owner: Int[Array, " slots"]) -> "Averages":
        """The union of the groups that each slot owns. An owner is one of its own groups."""

        def total(terms: Array) -> Array:
            return sum_by_label(terms, owner, len(owner))

        mass = total(self.mass)
        part = divide(self.mass, mass[owner])
        means = self.means + total(part[:, None] * (self.means - self.means[owner]))
        spread = squared_norm(self.means - means[owner]) / means.shape[1]
        return Averages(means, total(part * (self.variances + spread)), mass)


@stage()
def average(rows: Rows, frame: Frame, classes: Gaussians) -> Averages:
    """Each row is summed about its own class's centre, so that no distance between classes costs precision."""
    pivots, width = frame.lift(classes.centres), len(classes.mass)

    def term(weight: Array, x: Array) -> tuple[Array, ...]:
        x, weight = frame.clean(x, weight)
        scores = classes.scores(frame.project(jax.lax.stop_gradient(x)))
        odds = jnp.exp(scores - scores.max(0, initial=-1e30))
        least = odds.max(0)
        for _ in range(SHARERS - 1):
            least = jnp.where(odds < least, odds, 0).max(0)
        total = jnp.where(odds < least, 0, odds).sum(0) + 1e-30

        def share_out(state: tuple[Array, tuple], _: None) -> tuple[tuple[Array, tuple], None]:
            odds, sums = state

            def add() -> tuple[Array, tuple]:
                top, label = peak(odds)
                y, share = x - pivots[label], top / total * weight
                terms = share, share[:, None] * y, share * squared_norm(y)
                more = tuple(old + sum_by_label(term, label, width) for old, term in zip(sums, terms, strict=True))
                return jnp.where(jnp.arange(width)[:, None] == label, 0, odds), more

            # Where groups are far apart, each row has only one.
            return jax.lax.cond(odds.max() > jnp.finfo(odds.dtype).eps, add, lambda: state), None

        start = odds, (jnp.zeros(width), jnp.zeros_like(pivots), jnp.zeros(width))
        return jax.lax.scan(share_out, start, length=SHARERS)[0][1]

    mass, first, second = sum_rows(term, rows.weight, rows.x, width=max(frame.dim, width))
    move = divide(first, mass[:, None])
    return Averages(pivots + move, jnp.maximum(divide(second, mass) - squared_norm(move), 0) / frame.dim, mass)
