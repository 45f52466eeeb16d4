"""`reduce_dimension`: the subspace of the paper's learner, in the caller's units."""

from typing import Any

import jax
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxld._core import arguments
from jaxld._core.keys import own_key
from jaxld._core.rows import read_rows
from jaxld._core.sample import sample_size, take_sample
from jaxld._core.sharding import on_any_mesh
from jaxld.mixture.subspace import Subspace, find_subspace


@on_any_mesh
def reduce_dimension(
    x: Any, min_weight: float, *, key: PRNGKeyArray, sigma: ArrayLike | None = None, sample_weight: Any = None
) -> Subspace:
    """A subspace of about 2 / `min_weight` dimensions that passes close to the mean of every heavy component.

    Args:
        x: rows, in any form that `learn_mixture` takes.
        min_weight: the least share of the rows that a component has.
        key: a JAX random key.
        sigma: the components' common scale (Lemma 4.6). If left out they may differ (DimensionReduce), and each
            mean is close in its own sigma.
        sample_weight: relative weights of the rows; zero means absent.
    """
    share, sigma = arguments.check_share("min_weight", min_weight), arguments.check_sigma(sigma)
    rows, layout = read_rows(x, sample_weight, share)
    sample_key, key = jax.random.split(own_key(key))
    sample = take_sample(rows, share, sigma, sample_size(rows, share), sample_key)
    found = find_subspace(sample, share, key)
    return Subspace(sample.frame.lift(found.origin) * sample.frame.unit, sample.frame.lift(found.basis), layout)
