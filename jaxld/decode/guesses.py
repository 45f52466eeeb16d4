"""Guesses of sigma (Section 4.2), from the distances between pairs of rows.

Two rows of a spherical Gaussian are about sigma sqrt(2 dim) apart. So each of a few random rows, the probes, counts
its distances to the others on a geometric grid of sigmas. It votes for each point of the grid from the first that holds
a third of a group's weight, up to the first peak. A group may straddle two points of the grid, so a sigma with a
quarter of a group's share of the votes is a guess.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxld._core.linalg import Anchored, squared_distances
from jaxld._core.noise import choose_rows
from jaxld._core.sample import Sample
from jaxld._core.stage import bucket, stage
from jaxld.multifilter.spectral import MAX_GUESSES

RATIO = 2**0.5  # between neighbours on the grid; sigma is an upper bound, so a guess serves the spreads just below it
GRID = 80  # points to each side of the working unit
PROBES_PER_GROUP = 48
MOST_PROBES = 4096
RISING = 1.2  # below its own sigma, a Gaussian's pairs grow by at least RATIO from one point of the grid to the next


def guess_sigmas(
    sample: Sample, share: float, key: PRNGKeyArray, known: Float[Array, " groups"] | None = None
) -> Float[Array, " guesses"]:
    """For groups of weight `share`. They rise, and are infinite where there are fewer than `MAX_GUESSES`.

    Pair distances show a group's mean spread. A long group needs its widest, so `known` spreads are covered too.
    """
    return _guess(sample, share, key, known, min(bucket(PROBES_PER_GROUP / share), MOST_PROBES))


@stage("probes")
def _guess(sample: Sample, share: ArrayLike, key: PRNGKeyArray, known: Array | None, probes: int) -> Array:
    index = choose_rows(sample.weight, probes, key, 1)
    x, grid = sample.x[index], RATIO ** jnp.arange(-GRID, GRID + 1.0)
    variances = squared_distances(x, Anchored.at(x[0], x)) / (2 * sample.frame.dim)
    places = jnp.clip(jnp.ceil(jnp.log(variances) / jnp.log(RATIO**2)), -GRID, GRID).astype(int) + GRID
    elected = _votes(places, index[:, None] != index, share).mean(0, dtype=float) >= share / 4

    guesses = jnp.where(elected, grid, jnp.inf)
    if known is not None:
        covering = _cover(known, MAX_GUESSES // 2)
        alike = jnp.abs(jnp.log(covering[:, None] / grid)) <= jnp.log(RATIO) / 2
        guesses = jnp.append(covering, _smallest(jnp.where(alike.any(0), jnp.inf, guesses), MAX_GUESSES // 2))
    return _smallest(guesses, MAX_GUESSES)


def _votes(
    places: Int[Array, "probes probes"], counted: Bool[Array, "probes probes"], share: ArrayLike
) -> Bool[Array, "probes grid"]:
    """`places` are those of the pairs' sigmas on the grid, rounded up."""
    counts = jax.vmap(lambda place: jnp.bincount(place, length=2 * GRID + 2))(jnp.where(counted, places, 2 * GRID + 2))
    pairs = counts.astype(float) / len(places)
    here, following = pairs[:, :-1], pairs[:, 1:]
    holds_group = jnp.cumsum(here, axis=1) >= share / 3
    first_peak = jnp.argmax(holds_group & (here > 0) & (following <= RISING * here), axis=1, keepdims=True)
    return holds_group & (jnp.arange(2 * GRID + 1) <= first_peak)


def _cover(spreads: Float[Array, " spreads"], count: int) -> Float[Array, " count"]:
    """Guesses such that each finite spread has one at most `RATIO` times above it. The last covers the rest."""

    def next_guess(left: Array, turn: Array) -> tuple[Array, Array]:
        covered = jnp.isfinite(left) & ((left <= RATIO * left.min()) | (turn == count - 1))
        guess = jnp.where(covered.any(), jnp.max(left, where=covered, initial=0), jnp.inf)
        return jnp.where(covered, jnp.inf, left), guess

    return jax.lax.scan(next_guess, spreads, jnp.arange(count))[1]


def _smallest(values: Float[Array, " values"], count: int) -> Float[Array, " count"]:
    return -jax.lax.top_k(-values, count)[0]


def least_guess_above(guesses: Float[Array, " guesses"], spreads: Float[Array, " k"]) -> Float[Array, " k"]:
    """The largest guess, where none is above."""
    largest = jnp.max(guesses, where=jnp.isfinite(guesses), initial=0)
    return jnp.min(jnp.where(guesses >= spreads[:, None], jnp.minimum(guesses, largest), largest), axis=1)
