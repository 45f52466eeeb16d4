"""Clustering the hypotheses (Section 4): many leaves and seeds describe one component, and become one class."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxld._core.keys import Draw
from jaxld._core.linalg import squared_norm
from jaxld._core.result import heaviest_first
from jaxld._core.sample import Sample, draw
from jaxld._core.shapes import chi_square_cutoff
from jaxld._core.stage import stage
from jaxld.decode.spheres import Background, refine
from jaxld.decode.worklist import Forest
from jaxld.search import HEAVY, Averages

ROWS_PER_SEED = 64  # on which the spheres are refined
EQUIVALENT = 3  # sigmas; a sphere that is nearer to a class describes the same component
CORE = 2  # deviations of the squared distance; farther rows may well be a neighbour's


class _Clustering(NamedTuple):
    free: Float[Array, " rows"]  # the weight that no class has taken
    mass: Float[Array, " spheres"]  # what each took; zero for one that founded no class


@stage("seeds", "length")
def cluster(
    sample: Sample,
    forest: Forest,
    guesses: Float[Array, " guesses"],
    share: ArrayLike,
    seeds: int,
    length: int,
    key: PRNGKeyArray,
) -> Averages:
    """A sphere for each class of hypotheses, padded to `length` with zero mass.

    The hypotheses are first refined as spheres. Tightest first, a sphere founds a class if it is far from the earlier
    ones, and the rows that they left near it are heavy.
    """
    index, weight, _ = draw(sample.weight, ROWS_PER_SEED * seeds, key, Draw.BATCH)
    x, dim = sample.x[index], sample.frame.dim
    centres, variances, *_ = refine(x, weight, Background(None, dim), forest, guesses, share, seeds, key)

    def consider(state: _Clustering, j: Array) -> tuple[_Clustering, None]:
        near: Bool[Array, " rows"] = squared_norm(x - centres[j]) <= chi_square_cutoff(dim, CORE) * variances[j]
        equivalent = (state.mass > 0) & (squared_norm(centres - centres[j]) <= EQUIVALENT**2 * variances[j])
        mass = jnp.sum(state.free, where=near)
        founds = (mass >= HEAVY * share) & ~equivalent.any()
        return _Clustering(jnp.where(founds & near, 0, state.free), state.mass.at[j].set(founds * mass)), None

    mass = jax.lax.scan(consider, _Clustering(weight, jnp.zeros_like(variances)), jnp.argsort(variances))[0].mass
    order, valid = heaviest_first(mass, mass > 0, length)
    return Averages(centres[order], variances[order], jnp.where(valid, mass[order], 0))
