"""The spectral check of the search's groups, each at its own scale. The tree then opens those that fail.

A cell with a shape takes in a trail of junk that leads away from a round group, or to another. The tree cuts it off.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxld._core.blocks import cut, paste, sum_by_label
from jaxld._core.linalg import divide, dot, root, squared_norm
from jaxld._core.noise import choose
from jaxld._core.sample import Sample
from jaxld._core.sharding import replicate
from jaxld._core.stage import stage
from jaxld._core.stats import average, effective_count, gaussian_edge, principal_axes
from jaxld.fit import HEAVY, SLACK
from jaxld.polynomials import hermite

ROWS = 1024  # drawn from each group
TOGETHER = 4  # groups in one vmap
SIGNIFICANT = 5  # standard errors, for the worst of many groups


@stage("slots")
def failing_scales(
    sample: Sample, label: Int[Array, " rows"], share: ArrayLike, slots: int, key: PRNGKeyArray
) -> Float[Array, " slots"]:
    """For each heavy group that fails, the spread of the sphere that it may hide. Infinite for the others."""
    mass, order = jax.lax.top_k(sum_by_label(sample.weight, label, slots), slots)

    def check_some(turn: Array, scales: Array) -> Array:
        groups, begin = cut(order, turn * TOGETHER, TOGETHER), turn * TOGETHER
        weights = jnp.where(label[None] == groups[:, None], sample.weight[None], 0)
        return paste(scales, jax.vmap(_scale_if_failing, (None, 0, None))(sample, weights, key), begin)

    heavy = mass >= HEAVY * share
    scales = jax.lax.fori_loop(0, -(-heavy.sum() // TOGETHER), check_some, jnp.full(slots, jnp.inf))
    return replicate(scales.at[order].set(jnp.where(heavy, scales, jnp.inf)), sample.x)


def _scale_if_failing(sample: Sample, weight: Float[Array, " rows"], key: PRNGKeyArray) -> Float[Array, ""]:
    """A group fails if it is round but for one long axis, and is no Gaussian along that. Infinite if it passes."""
    count = 1 / (1 / ROWS + divide(jnp.ones(()), effective_count(weight)))
    y, shares = sample.x[choose(weight, ROWS, key)], jnp.full(ROWS, 1 / ROWS)
    y -= average(y, shares)[None]
    _, variances, axes = principal_axes(y, shares, jnp.zeros(y.shape[1]), 2, key)
    along, longest = dot(y, axes[0]), variances[0]
    scale = root((jnp.mean(squared_norm(y)) - longest) / max(sample.frame.dim - 1, 1))
    stretched = variances > (SLACK * gaussian_edge(sample.frame.dim, count) * scale) ** 2
    moments = hermite(divide(along, root(longest)), 4)[:, 3:].mean(0)  # a Gaussian's are zero, give or take 1 a row
    fails = stretched[0] & ~stretched[-1] & (jnp.abs(moments).max() > SIGNIFICANT / jnp.sqrt(count)) & (scale > 0)
    return jnp.where(fails, scale, jnp.inf)
