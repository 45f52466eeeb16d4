"""The multifilter trees of a sample, one for each root at each guess of sigma."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from tqdm import tqdm

from jaxld._core.sample import Sample
from jaxld._core.stage import bucket
from jaxld.decode.drivers import Forest, run_compiled, run_worklist
from jaxld.decode.naive import naive_clustering
from jaxld.decode.proposals import propose
from jaxld.decode.tree import Tree
from jaxld.fit import Groups
from jaxld.multifilter import Tails


@jax.jit(static_argnames="heavy")
def tails_of(sample: Sample, alpha: float, failure_probability: float = 1e-3, heavy: bool = False) -> Tails:
    return Tails.of(sample.weight, alpha, sample.frame.dim, failure_probability, step=sample.step, heavy=heavy)


def grow_forest(
    sample: Sample,
    guesses: Float[Array, " guesses"] | None,
    tails: Tails,
    alpha: float,
    degree: int,
    key: PRNGKeyArray,
    *,
    compiled: bool,
    progress: bool = False,
) -> tuple[Forest, Tree | None]:
    """The leaves, and the record of the search unless it is `compiled`. `guesses` may be left out with a sigma."""
    sigmas: Any = sample.sigma[None] if guesses is None and sample.sigma is not None else guesses
    root_key, key = jax.random.split(key)
    capacity = min(bucket(4 / alpha + 16), 1024) * (2 if sample.sigma is None else 1)
    probed = min(len(sample.x), max(8192, bucket(160 / alpha, 4)))  # the density test then knows a weight to 8%
    roots = naive_clustering(sample.x, sample.weight, sigmas, tails, root_key, capacity=capacity, batch_size=probed)
    problem = sample.x, sample.weight, roots, tails, key
    if compiled:
        return run_compiled(*problem, degree=degree, capacity=capacity), None
    with tqdm(desc="list_decode", unit=" subsets", disable=not progress) as bar:
        return run_worklist(
            *problem, degree=degree, capacity=capacity, unit=float(sample.frame.unit), on_step=bar.update
        )


def tree_hints(
    sample: Sample, groups: Groups, share: float, degree: int, key: PRNGKeyArray
) -> Float[Array, "hints dim"]:
    """The means of the leaves, at the scales of the search's groups; NaN where there are fewer."""
    scale_key, key = jax.random.split(key)
    sigmas = propose(sample, groups, share, False, scale_key)[1]
    forest = grow_forest(sample, sigmas, tails_of(sample, share), share, degree, key, compiled=True)[0]
    return jnp.where(forest.real[:, None], forest.leaves.mean, jnp.nan)
