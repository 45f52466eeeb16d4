"""Radii for a mixture's components, from fresh rows (docs/algorithm.md)."""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr
from jax.scipy.stats import norm
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxld._core.linalg import HUGE, dot, normalise, rounding_error, safe_divide, safe_sqrt, squared_norm
from jaxld._core.quantiles import quantile
from jaxld._core.shapes import Shapes
from jaxld._core.sharding import on_any_mesh
from jaxld._core.stage import stage
from jaxld._core.stats import chi_square_bound
from jaxld.multifilter import Subset, Tails, spectral_check

WIDER = 1.25  # times its component's spread: the bound on a Gaussian's that `certify` states and assumes
FACES = 64  # a cell has a face towards each of its nearest components
DEPTHS = (0.25, 0.5, 1.0, 2.0)  # of the layers inside a cell's boundary whose rows are counted
EVENTS = 3  # the mean, the layers and the spectrum share the failure probability
LOWEST = -8.0  # a Gaussian centred this far outside a cell is not worth a radius


@on_any_mesh
@stage()
def component_radii(
    means: Float[Array, "k dim"],
    sigmas: Float[Array, " k"],
    thresholds: Float[Array, " k"],
    weights: Float[Array, " k"],
    shapes: Shapes | None,
    x: Float[Array, "rows dim"],
    eps: ArrayLike,
    failure_probability: ArrayLike,
    key: PRNGKeyArray,
) -> Float[Array, " k"]:
    """Infinite for padding, which has zero weight. A row with NaN or infinity is in no cell."""
    means, sigmas, thresholds, shapes, x = jax.lax.stop_gradient((means, sigmas, thresholds, shapes, x))
    length, finite, units = len(means), jnp.isfinite(x).all(1), WIDER * sigmas
    chance = failure_probability / (EVENTS * length)

    def whiten(k: Array, offsets: Array) -> Array:
        """In the coordinates where component k's Gaussian is assumed to spread by 1 at most."""
        y = jnp.clip(offsets / units[k], -HUGE, HUGE)
        return y if shapes is None else shapes.take(k).whiten(y)

    def for_component(j: Array) -> Array:
        y, others = whiten(j, jnp.where(finite[:, None], x - means[j][None], 0)), whiten(j, means - means[j][None])
        # A face lies where its two components are equally many deviations away.
        theirs = jax.vmap(lambda k: whiten(k, (means[k] - means[j])[None])[0])(jnp.arange(length))
        mine, theirs = safe_sqrt(squared_norm(others)), safe_sqrt(squared_norm(theirs))
        faces = jnp.where((weights > 0) & (mine > 0), safe_divide(mine * theirs, mine + theirs), jnp.inf)
        faces, nearest = jax.lax.top_k(-faces, min(FACES, length))
        to_faces = -jnp.max(dot(normalise(others[nearest]), y.T) + faces[:, None], axis=0)
        depth = jnp.where(finite, jnp.minimum(to_faces, thresholds[j] / units[j] - safe_sqrt(squared_norm(y))), -1)

        shift, error = _locate(y, depth, eps, chance, jax.random.fold_in(key, j))
        if shapes is not None:
            shift, error = shapes.colour(shift[None], j[None])[0], error * shapes.take(j).widest()
        return (safe_sqrt(squared_norm(shift)) + error + rounding_error(means[j] / units[j])) * units[j]

    def visit(j: Array) -> Array:
        return jax.lax.cond(weights[j] > 0, for_component, lambda _: jnp.full((), jnp.inf, float), j)

    return jax.lax.map(visit, jnp.arange(length))


def _locate(
    y: Float[Array, "rows dim"], depth: Float[Array, " rows"], eps: ArrayLike, chance: ArrayLike, key: PRNGKeyArray
) -> tuple[Float[Array, " dim"], Float[Array, ""]]:
    """The mean of the rows in a convex cell, and how far from it the Gaussian that supplies them can be centred."""
    inside, dim, log_inv_delta = (depth >= 0).astype(float), y.shape[1], -jnp.log(chance)
    count = jnp.maximum((1 - eps) * inside.sum(), 1)
    subset = Subset.of(y, inside, 1.0, 1.0, Tails(count, count, count, log_inv_delta, jnp.asarray(dim, float)))
    spectrum = spectral_check(subset, 1, key)
    from_junk = jnp.sqrt(spectrum.bounds[0] * eps / (1 - eps))
    noise = jnp.sqrt(chi_square_bound(dim, log_inv_delta) / count)

    # The inliers' mean is off by `noise`, and the cell's by `from_junk` more. Beyond those, they spread by 1 at most.
    along = dot(subset.y, spectrum.vectors[0])
    kept = jnp.where(along**2 <= quantile(along**2, inside, count), inside, 0)
    too_wide = jnp.sum(kept * along**2) / kept.sum() > (1 + 2 * noise) ** 2 + from_junk**2
    error = from_junk + noise + _truncation_bias(depth, count, log_inv_delta)
    return subset.mean, jnp.where(too_wide | jnp.isnan(error) | (inside.sum() < 1), jnp.inf, error)


def _truncation_bias(depth: Float[Array, " rows"], count: Array, log_inv_delta: Array) -> Float[Array, ""]:
    """By isoperimetry, a cell that holds only Phi(a) of a Gaussian has at most Phi(a - t) of it deeper than t.

    So few rows near the boundary show that a is large, and the cell then moves the mean by at most phi(a) / Phi(a).
    """
    layers = jnp.asarray(DEPTHS)
    seen = jnp.sum((depth >= 0)[None] & (depth[None] < layers[:, None]), axis=1, dtype=float) / count
    shallow = (jnp.sqrt(seen) + jnp.sqrt((log_inv_delta + math.log(len(DEPTHS))) / count)) ** 2  # Okamoto
    a = jnp.linspace(LOWEST, -LOWEST, 513)[:, None]
    refuted = log_ndtr(a - layers[None]) - log_ndtr(a) < jnp.log1p(-jnp.minimum(shallow, 1))[None]
    least = jnp.max(a[:, 0], where=refuted.any(1), initial=-jnp.inf)
    return jnp.where(least > -jnp.inf, jnp.exp(norm.logpdf(least) - log_ndtr(least)), jnp.inf)
