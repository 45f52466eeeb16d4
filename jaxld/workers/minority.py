"""An honest majority: clip the longest gradients, and filter on the Gram matrix of the recent steps.

Unlike workers are outliers at any one step, each in a direction of its own. Junk that moves the mean shares one, and
keeps it from step to step.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxld._core.linalg import divide, dot, normalise, root, top_component
from jaxld.workers.copies import novelty, squared_gaps

ROUNDS = 16  # each removes at least one worker, and much of those who side with it
POWER_STEPS = 4  # in a round, from the last round's direction
LEAST = 2 / 3  # of the honest workers' number stays, whatever the share of the others


def filter_workers(
    gram: Float[Array, "workers workers"],
    usable: Bool[Array, " workers"],
    history: Float[Array, "workers workers"],
    honest: Int[Array, ""],
    memory: float,
    key: PRNGKeyArray,
) -> tuple[Float[Array, " workers"], Float[Array, "workers workers"]]:
    """The weights, and the new history."""
    lengths = root(jnp.diag(gram))
    # Some honest gradient is at least this long, and so no worker can do more harm than an honest one might.
    longest = jnp.minimum(jnp.sort(jnp.where(usable, lengths, jnp.inf))[honest - 1], lengths.max())
    clip = jnp.where(lengths > longest, divide(longest, lengths), 1)
    scale = divide(clip, longest)
    history = memory * history + (1 - memory) * gram * scale[:, None] * scale[None]
    start = novelty(squared_gaps(history), usable, honest)
    least = jnp.maximum(start.sum() - 2 * (usable.sum() - honest), LEAST * honest)
    weights = _soft_filter(history, start, 0.999 * least, key) * clip
    return divide(weights, weights.sum()), history


def _soft_filter(gram: Array, start: Array, least: Array, key: PRNGKeyArray) -> Float[Array, " workers"]:
    """Weights fall with the squared distance along the top eigenvector. The iterate of least eigenvalue is kept."""

    def one_round(state: tuple[Array, Array], noise: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        weights, along = state
        shares = divide(weights, weights.sum())
        along = top_component(gram, shares, normalise(along) + 0.1 * normalise(noise), POWER_STEPS)
        farthest = jnp.max(along**2, where=weights > 1e-3, initial=0)
        spread = jnp.where(weights.sum() >= least, dot(shares, along**2), jnp.inf)
        return (weights * jnp.maximum(1 - divide(along**2, farthest), 0), along), (weights, spread)

    noise = jax.random.normal(key, (ROUNDS, len(gram)))
    iterates, spreads = jax.lax.scan(one_round, (start, jnp.zeros_like(start)), noise)[1]
    return iterates[jnp.argmin(spreads)]
