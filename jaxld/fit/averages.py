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


@stage("width")
def average(rows: Rows, frame: Frame, classes: Gaussians, width: int) -> tuple[Gaussians, Averages]:
    """The first `width` classes, and their averages."""
    classes = classes.first(width)
    pivots = frame.lift(classes.centres)

    def term(weight: Array, x: Array) -> tuple[Array, ...]:
        x, weight = frame.clean(x, weight)
        scores = classes.scores(frame.project(jax.lax.stop_gradient(x)))

        def next_best(scores: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            top, label = peak(scores)
            return jnp.where(jnp.arange(width)[:, None] == label, -jnp.inf, scores), (top, label)

        tops, labels = jax.lax.scan(next_best, scores, length=SHARERS)[1]
        shares = jax.nn.softmax(tops, axis=0, where=tops > -jnp.inf) * weight

        def moments(share: Array, label: Array) -> tuple[Array, ...]:
            y = jnp.where(share[:, None] > 0, x - pivots[label], 0)
            return tuple(
                sum_by_label(each, label, width) for each in (share, share[:, None] * y, share * squared_norm(y))
            )

        return jax.tree.map(lambda parts: parts.sum(0), jax.lax.map(lambda pair: moments(*pair), (shares, labels)))

    mass, first, second = sum_rows(term, rows.weight, rows.x, width=max(frame.dim, width))
    move = divide(first, mass[:, None])
    return classes, Averages(pivots + move, jnp.maximum(divide(second, mass) - squared_norm(move), 0) / frame.dim, mass)
