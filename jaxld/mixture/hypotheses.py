"""Before and after list decoding in Section 4: the guesses of sigma, and the clustering of the hypotheses."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxld._core.linalg import root, squared_norm
from jaxld._core.noise import choose
from jaxld._core.sample import Sample
from jaxld._core.shapes import gate
from jaxld._core.stage import stage
from jaxld._core.stats import average, squares_from, widest_spread
from jaxld.decode.walk import Forest
from jaxld.multifilter.preference import LEAST_KEPT
from jaxld.search import HEAVY

GUESSES = 16
OCTAVES = 80  # of a variance, to each side of the working unit
STRETCH = 2.0  # times its mean spread: junk may stretch a hypothesis so far, and a second component goes further
RISING = 1.2  # below its own scale, a Gaussian's pairs grow by at least the root of two from one octave to the next


@stage("probes")
def guess_from_pairs(sample: Sample, share: ArrayLike, probes: int, key: PRNGKeyArray) -> Float[Array, " guesses"]:
    """Rising, and infinite where there are fewer. Two rows of one component are sigma sqrt(2 dim) apart.

    Each probe votes for the first octave in which its distances to the other rows peak, past half a component's weight.
    """
    others = sample.x[choose(sample.weight, 8 * probes, key)]

    def vote(probe: Array) -> Array:
        variances = squared_norm(others - probe[None]) / (2 * others.shape[1])
        octave = jnp.clip(jnp.ceil(jnp.log2(variances)), -OCTAVES, OCTAVES).astype(int) + OCTAVES
        pairs = jnp.bincount(octave, length=2 * OCTAVES + 2).astype(float) / len(others)
        return jnp.argmax((jnp.cumsum(pairs)[:-1] >= share / 2) & (pairs[1:] <= RISING * pairs[:-1]) & (pairs[:-1] > 0))

    votes = jax.lax.map(vote, sample.x[choose(sample.weight, probes, key, 1)], batch_size=8)
    elected = jnp.bincount(votes, length=2 * OCTAVES + 1).astype(float) >= share / 4 * probes
    octave = jnp.nonzero(elected, size=GUESSES, fill_value=-1)[0].astype(float)
    return jnp.where(octave >= 0, jnp.exp2((octave - OCTAVES) / 2), jnp.inf)


@stage()
def cluster(sample: Sample, forest: Forest, share: ArrayLike, key: PRNGKeyArray) -> Int[Array, " rows"]:
    """Each row's class of hypotheses, numbered from zero; -1 for none.

    Tightest first, a leaf founds a class if the rows that are left in it look like one whole, heavy sphere. The class
    takes every row around it, so that an equivalent hypothesis finds no support.
    """
    x, dim = sample.x, sample.x.shape[1]
    order = jnp.argsort(jnp.where(forest.real, forest.leaves.sigma, jnp.inf))

    def consider(turn: Array, label: Array) -> Array:
        free = jnp.where(label < 0, sample.weight, 0)
        own = jnp.where(jnp.unpackbits(forest.leaves.member[order[turn]], count=len(x)) > 0, free, 0)

        def found() -> Array:
            squares = squares_from(x, average(x, own))
            variance = jnp.sum(own * squares, where=own > 0) / (own.sum() * dim)
            around = (free > 0) & (squares <= gate(dim) * variance)
            spread = widest_spread(x, own, jnp.where(own > 0, 0, 1), 1, dim, key)
            across = (dim * variance - spread.seen[0] ** 2) / (dim - 1) if dim > 1 else variance
            is_round = spread.least[0] <= STRETCH * root(across)
            is_whole = LEAST_KEPT * jnp.sum(free, where=around) <= own.sum()
            return jnp.where(around & is_round & is_whole, label.max() + 1, label)

        return jax.lax.cond(own.sum() >= HEAVY * share, found, lambda: label)

    return jax.lax.fori_loop(0, forest.count, consider, jnp.full(len(x), -1))
