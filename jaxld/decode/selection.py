"""Choosing among candidates with rows known to be real, and the error of the choice (docs/algorithm.md)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.linalg import dot, normalise, safe_divide, safe_sqrt, squared_norm
from jaxld._core.stats import chi_square_bound

STRAY = 4  # median distances from the trusted rows' median; even on a line, a Gaussian's row is that far once in 140
TIED = 2  # standard errors of the trusted mean, along the gap between two candidates
EVENTS = 4  # the bound along directions and the three on the length share the failure probability
TILTS = (0.1, 0.3, 0.6, 0.85)  # of Chernoff's bound from the scatter and sigma; each gives a bound


class Trusted(NamedTuple):
    """The trusted rows' number, mean, and summed squared distances from it."""

    rows: Float[Array, ""]
    mean: Float[Array, " dim"]
    scatter: Float[Array, ""]

    @classmethod
    def of(cls, x: Float[Array, "rows dim"], used: Bool[Array, " rows"]) -> "Trusted":
        count, pivot = used.sum(dtype=x.dtype), x[jnp.argmax(used)]
        offsets = jnp.where(used[:, None], x - pivot, 0)
        shift = safe_divide(offsets.sum(0), count)
        return cls(count, pivot + shift, jnp.sum(jnp.where(used, squared_norm(offsets - shift), 0)))


def without_strays(x: Float[Array, "rows dim"], sigma: Array) -> Bool[Array, " rows"]:
    """The finite rows, less those that neither the others' spread nor `sigma` can account for, such as a typo."""
    finite = jnp.isfinite(x).all(1)
    x = jnp.where(finite[:, None], x, jnp.nan)
    squares = squared_norm(x - jnp.nanmedian(x, axis=0))
    return finite & (squares <= STRAY**2 * jnp.maximum(jnp.nanmedian(squares), x.shape[1] * sigma**2))


def choose(
    means: Float[Array, "k dim"],
    valid: Bool[Array, " k"],
    x: Float[Array, "rows dim"],
    used: Bool[Array, " rows"],
    scores: Float[Array, "k rows"],
) -> Int[Array, ""]:
    """The candidate nearest to the trusted mean. Junk sets the shapes behind `scores`, which decide only ties."""
    trusted = Trusted.of(x, used)
    nearest = jnp.argmin(jnp.where(valid, squared_norm(means - trusted.mean), jnp.inf))
    gaps, offsets = means - means[nearest], jnp.where(used[:, None], x - trusted.mean, 0)
    noise = safe_divide(squared_norm(dot(normalise(gaps), offsets.T)), trusted.rows * (trusted.rows - 1))
    tied = valid & (squared_norm(gaps) <= TIED**2 * noise)
    best = jnp.argmax(jnp.where(tied, jnp.sum(scores, axis=1, where=used), -jnp.inf))
    return jnp.where(tied[best], best, nearest)


def error_bound(
    means: Float[Array, "k dim"],
    radii: Float[Array, " k"],
    sigmas: Float[Array, " k"],
    possible: Bool[Array, " k"],
    chosen: Int[Array, ""],
    trusted: Trusted,
    heavy: Bool[Array, ""],
    failure_probability: ArrayLike,
    *,
    fresh: bool,
) -> Float[Array, ""]:
    """How far `means[chosen]` is from the true mean, which lies in the ball of one of the `possible` candidates.

    Unless the trusted rows are `fresh`, the list may depend on them, and so may the directions between its candidates.
    """
    (length, dim), count, chance = means.shape, trusted.rows, failure_probability / EVENTS
    # If ball i holds the true mean, the trusted mean is within `along[i]` of it in the direction from candidate i to
    # any other, and within `overall[i]` in all.
    noise = sigmas / jnp.sqrt(count)
    along = noise * jnp.sqrt(jnp.where(heavy, length / chance, 2 * jnp.log(length / chance)))
    overall = noise * jnp.sqrt(jnp.where(heavy, dim / chance, chi_square_bound(dim, -jnp.log(chance))))
    overall = jnp.where(heavy | (count < 2), overall, jnp.minimum(overall, _by_scatter(trusted, sigmas, chance)))

    squares, gaps = squared_norm(means - trusted.mean), safe_sqrt(squared_norm(means - means[chosen]))
    distance = safe_sqrt(squares)
    # How much larger the true mean's squared distance can be from the chosen candidate than from candidate i.
    excess = squares[chosen] - squares + 2 * (jnp.minimum(along, overall) if fresh else overall) * gaps
    excess += 8 * jnp.finfo(means.dtype).eps * (squares[chosen] + squares)
    # The ball that holds the mean is the nearest among those of its sigma or more.
    possible &= (distance <= radii + overall) & ((excess >= 0) | (sigmas[chosen] < sigmas))
    bounds = jnp.minimum(jnp.minimum(safe_sqrt(radii**2 + excess), radii + gaps), distance[chosen] + overall)
    by_list = jnp.where(possible.any(), jnp.max(jnp.where(possible, bounds, 0)), jnp.inf)

    # A Student bound that holds for every covariance, and so needs neither a sigma nor the list.
    freedom = count - 1
    alone = trusted.scatter / freedom * jnp.expm1(2 * jnp.log(jnp.sqrt(count) / chance) / freedom)
    alone = jnp.where((trusted.scatter > 0) & ~heavy, distance[chosen] + jnp.sqrt(alone), jnp.inf)
    return jnp.where(count > 0, jnp.minimum(by_list, alone), jnp.inf)


def _by_scatter(trusted: Trusted, sigmas: Float[Array, " k"], chance: ArrayLike) -> Float[Array, " k"]:
    """The trusted mean's error. Measured rows spread by sigma in few directions; their scatter shows how many."""
    tilts = jnp.asarray(TILTS)[:, None]
    share = jnp.expm1(-jnp.log1p(-tilts) / (trusted.rows - 1))
    squares = (share * trusted.scatter + 2 * sigmas[None] ** 2 * (jnp.log(len(TILTS)) - jnp.log(chance))) / tilts
    return jnp.sqrt(squares.min(0) / trusted.rows)
