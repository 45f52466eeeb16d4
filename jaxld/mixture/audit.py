"""The paper's stages check the search's groups, and the tree opens those that fail.

A cell with a shape takes in a trail of junk that leads away from a round group, or to another. The tree cuts it off.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxld._core.blocks import cut, paste, sum_by_label
from jaxld._core.linalg import divide, dot, root, squared_norm
from jaxld._core.result import is_traced
from jaxld._core.sample import Sample, choose
from jaxld._core.sharding import replicate
from jaxld._core.stage import stage
from jaxld._core.stats import effective_count, gaussian_edge
from jaxld.decode.scales import guess_sigmas
from jaxld.fit import HEAVY, SLACK
from jaxld.mixture.learner import classes_of
from jaxld.multifilter import Subset, Tails, spectral_check
from jaxld.polynomials import hermite

ROWS = 1024  # drawn from each group
TOGETHER = 4  # groups in one vmap
SIGNIFICANT = 5  # standard errors, for the worst of many groups


def spheres_within(
    sample: Sample, share: float, degree: int, key: PRNGKeyArray, label: Int[Array, " rows"], slots: int, **driver: bool
) -> Int[Array, " rows"] | None:
    """Each row's class among the whole spheres that hide in the groups `label`, or -1. None if all groups pass."""
    check_key, key = jax.random.split(key)
    suspects, guesses, failed = _check(sample, label, share, slots, check_key)
    if not is_traced(failed) and not failed:
        return None
    return classes_of(suspects, guesses, share, degree, key, **driver)[0]


@stage("slots")
def _check(
    sample: Sample, label: Int[Array, " rows"], share: ArrayLike, slots: int, key: PRNGKeyArray
) -> tuple[Sample, Float[Array, " guesses"], Array]:
    """The rows of the groups that fail, their scales, and whether there are any."""
    mass, order = jax.lax.top_k(sum_by_label(sample.weight, label, slots), slots)

    def check_some(turn: Array, scales: Array) -> Array:
        groups, begin = cut(order, turn * TOGETHER, TOGETHER), turn * TOGETHER
        weights = jnp.where(label[None] == groups[:, None], sample.weight[None], 0)
        return paste(scales, jax.vmap(_scale_if_failing, (None, 0, None))(sample, weights, key), begin)

    heavy = mass >= HEAVY * share
    scales = jax.lax.fori_loop(0, -(-heavy.sum() // TOGETHER), check_some, jnp.full(slots, jnp.inf))
    scales = jnp.where(heavy, scales, jnp.inf)
    failed = jnp.zeros(slots + 1, bool).at[order].set(jnp.isfinite(scales))
    suspects = dataclasses.replace(sample, weight=jnp.where(failed[label], sample.weight, 0))
    return suspects, *replicate((guess_sigmas(scales, jnp.full(1, jnp.inf)), failed.any()), sample.x)


def _scale_if_failing(sample: Sample, weight: Float[Array, " rows"], key: PRNGKeyArray) -> Float[Array, ""]:
    """A group fails if it is round but for one long axis, and is no Gaussian along that. Infinite if it passes."""
    (draw_key, key), dim = jax.random.split(key), sample.x.shape[1]
    count = 1 / (1 / ROWS + divide(jnp.ones(()), effective_count(weight)))
    tails = Tails(jnp.ones(()), count, count, jnp.ones(()), dim)
    subset = Subset.of(sample.x[choose(weight, ROWS, draw_key)], jnp.full(ROWS, 1 / ROWS), 1.0, 1.0, tails)
    spectrum = spectral_check(subset, 1, key)
    along = dot(subset.y, spectrum.vectors[0])
    longest = jnp.mean(along**2)
    scale = root((jnp.mean(squared_norm(subset.y)) - longest) / max(sample.frame.dim - 1, 1))
    stretched = spectrum.bounds > (SLACK * gaussian_edge(sample.frame.dim, count) * scale) ** 2
    moments = hermite(divide(along, root(longest)), 4)[:, 3:].mean(0)  # a Gaussian's are zero, give or take 1 a row
    fails = stretched[0] & ~stretched[1] & (jnp.abs(moments).max() > SIGNIFICANT / jnp.sqrt(count)) & (scale > 0)
    return jnp.where(fails, scale, jnp.inf)
