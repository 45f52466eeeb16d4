"""Weights for workers of whom a majority is honest: clip the longest gradients, then run `robust_mean`'s filter.

The filter sees the Gram matrices of the recent steps. Honest workers with unlike data are outliers at any one step,
each in a direction of its own. Junk that moves the mean shares a direction, and usually keeps it from step to step.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxld._core.linalg import dot, factorise, safe_divide, safe_sqrt
from jaxld.mean.moments import points_with_gram
from jaxld.mean.spectral import Limits, least_after_cut, spectral_filter
from jaxld.workers.copies import discount_copies, squared_gaps

TRIMMED = 1.5  # times the dishonest share: trimming takes honest weight along with theirs


def filter_workers(
    gram: Float[Array, "workers workers"],
    usable: Bool[Array, " workers"],
    history: Float[Array, "workers workers"],
    honest: Int[Array, ""],
    memory: float,
) -> tuple[Float[Array, " workers"], Float[Array, "workers workers"]]:
    """The weights, and the new history."""
    lengths = safe_sqrt(jnp.diag(gram))
    # Some honest gradient is at least this long, and so no worker can do more harm than an honest one might.
    longest = jnp.minimum(jnp.sort(jnp.where(usable, lengths, jnp.inf))[honest - 1], lengths.max())
    clip = jnp.where(lengths > longest, safe_divide(longest, lengths), 1)
    scale = safe_divide(clip, longest)
    clipped_gram = gram * scale[:, None] * scale[None]
    history = memory * history + (1 - memory) * clipped_gram

    present = jnp.maximum(usable.sum(), 1)
    bad_share = 1 - honest / present
    start = discount_copies(squared_gaps(history), usable, honest) / present
    # Discounting copies and trimming together take at most twice the dishonest share.
    limits = Limits(
        trimmed=TRIMMED * bad_share,
        least_after_trim=1 - 2 * bad_share,
        least_after_cut=least_after_cut(bad_share),
    )
    # A direction that is much wider now than in the history is new to it, as when the workers change at every step.
    remembered = jnp.minimum(safe_divide(_widest_variance(history, start), _widest_variance(clipped_gram, start)), 1)
    points = points_with_gram(remembered * history + (1 - remembered) * clipped_gram)
    # A worker who is merely far from the others is no danger once clipped, so only the spectral score counts.
    weights = clip * spectral_filter(points, start, present, limits, spectral_share=1).weight
    return safe_divide(weights, weights.sum()), history


def _widest_variance(gram: Float[Array, "workers workers"], weight: Float[Array, " workers"]) -> Float[Array, ""]:
    """The largest variance in any direction of the points with this Gram matrix."""
    shares = safe_divide(weight, weight.sum())
    means = dot(gram, shares)
    centred = gram - means[:, None] - means[None] + dot(shares, means)
    return factorise(jnp.linalg.eigvalsh, centred * jnp.sqrt(jnp.outer(shares, shares)))[-1]
