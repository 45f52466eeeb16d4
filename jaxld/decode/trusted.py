"""The group of a few trusted rows: the share alpha of the rows nearest to them, or a component that agrees with those.

The nearest rows are the better estimate where classes overlap. A component is better where they stand apart, since it
holds the whole class and does not lean towards the trusted rows.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import squared_norm
from jaxld._core.rows import Rows
from jaxld._core.sample import Sample
from jaxld._core.shapes import gate
from jaxld._core.stats import quantile
from jaxld.decode.reduction import Entries
from jaxld.decode.selection import Trusted, without_strays
from jaxld.search import Found

AGREEING = 0.6  # of the nearest rows must be the component's
PLAUSIBLE = 1.5  # times the squared distance that the trusted rows' mean would have, on average, from their class's


def trusted_group(
    rows: Rows, sample: Sample, found: Found, entries: Entries, trusted: Float[Array, "trusted dim"], alpha: ArrayLike
) -> tuple[Entries, Bool[Array, ""]]:
    """`entries`, which start with the components, with one marked as steered; and whether no group fits after all."""
    frame = sample.frame
    x, weight = frame.clean(jax.lax.stop_gradient(trusted), None)
    x = jnp.where(weight[:, None] > 0, x, jnp.nan)
    count, centre, scatter = Trusted.of(x, without_strays(x, jnp.zeros(()) if sample.sigma is None else sample.sigma))

    squares = squared_norm(sample.x - frame.project(centre))
    nearest = squares <= quantile(squares, sample.weight, 0.999 * jnp.minimum(alpha, sample.weight.sum()))
    means, spreads, support = sample.averages(rows, nearest[None].astype(float))
    fixed_mean, fixed_spread = jax.lax.stop_gradient((means[0], spreads))
    reach = jnp.maximum(jnp.sqrt(gate(frame.dim)) * fixed_spread, 1e-6 * jnp.abs(centre).max())

    slots = len(found.components.mass)
    held = sum_by_label(jnp.where(nearest[found.places], found.batch.weight, 0), found.label, slots + 1)
    best = jnp.argmax(held[:slots])
    error = squared_norm(centre - entries.means[best])
    variance = (scatter + frame.dim * fixed_spread[0] ** 2) / count  # the nearest rows' counts as one row's
    plausible = error <= PLAUSIBLE * variance * (1 + 4 / frame.dim) / count
    agrees = entries.valid[best] & (held[best] >= AGREEING * held.sum()) & plausible
    farthest = jnp.maximum(gate(frame.dim) * variance / frame.dim, reach[0] ** 2)  # that a row of either group lies
    unmatched = ~agrees & (squared_norm(centre - fixed_mean) > farthest)

    own = (~agrees & ~unmatched)[None]
    entries = dataclasses.replace(entries, steered=agrees & (jnp.arange(len(entries.valid)) == best))
    return entries.followed_by(Entries(means, fixed_spread, support, own, spreads, reach, best[None], own)), unmatched
