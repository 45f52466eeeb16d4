"""The spectral check (Section 3.9): the polynomials of one degree that vary most on a subset."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxld._core.blocks import sum_rows
from jaxld._core.linalg import LANCZOS_STEPS, dot, lanczos, normalise, squared_norm, top_eigenpairs
from jaxld._core.stage import with_standard_promotion
from jaxld._core.stats import covariance
from jaxld.multifilter.subset import Subset
from jaxld.multifilter.tails import MAX_DEGREE
from jaxld.polynomials import basis_size, hermite_features, to_coefficients, to_tensor
from jaxld.polynomials.evaluation import symmetric_harmonic

MAX_TENSOR = 2**22  # entries
MAX_DEPTH = 64  # spectral checks of one degree on a path down the tree
MAX_GUESSES = 16  # of sigma, each with such a path and a Voronoi cell
LEADING = 4
FIRST_STEPS = 12  # of Lanczos, for the top vector; the bounds hold even if that is not exact
ROUNDING = 1e-4  # of the top eigenvalue


class Spectrum(eqx.Module):
    """The covariance of a subset's Hermite features of one degree.

    Attributes:
        bounds: it is at most `bounds[0]` along `vectors[0]` plus `bounds[1]` across, as a quadratic form.
        vectors: its leading eigenvectors, which are polynomials' coefficients. Zero where there is none to be had.
        offset: the length of the features' mean.
    """

    bounds: Float[Array, "2"]
    vectors: Float[Array, "leading basis"]
    offset: Float[Array, ""]


def highest_degree(dim: int) -> int:
    return max(d for d in range(1, MAX_DEGREE + 1) if d == 1 or dim**d <= MAX_TENSOR)


def check_degree(degree: int, dim: int) -> None:
    if degree > highest_degree(dim):
        raise ValueError(f"degree={degree} is too high: in {dim} dimensions the limit is {highest_degree(dim)}.")


def default_degree(rows: int, dim: int, share: float) -> int:
    """The highest degree that has 50 rows for each feature, a small tensor, and a radius to gain at this share."""
    worthwhile = {2: share <= 0.05 and dim <= 64, 3: share <= 0.01 and dim <= 10}
    return max([1] + [d for d, worth in worthwhile.items() if worth and rows >= 50 * basis_size(dim, d)])


def is_dense(rows: int, dim: int, degree: int) -> bool:
    """Whether forming and decomposing the covariance costs less than Lanczos' products with it."""
    size = basis_size(dim, degree)
    if degree == 1:
        return size <= (1024 if rows >= 8 * size else 512)
    return size <= 512 and size**2 <= 2 * LANCZOS_STEPS * dim**degree


@with_standard_promotion
@jax.jit(static_argnames="degree")
def spectral_check(subset: Subset, degree: int, key: PRNGKeyArray) -> Spectrum:
    """The top of the spectrum at `degree`, without forming the matrix where it is large."""
    rows, dim = subset.y.shape
    size, dense = basis_size(dim, degree), is_dense(rows, dim, degree)
    if degree == 1 and dense:  # the features are the centred rows themselves
        return _of_matrix(covariance(subset.y, subset.shares, jnp.zeros(dim))[1], jnp.zeros(()))

    def total(term: Callable[[Array, Array], Array]) -> Array:
        # At degree 1 nothing as large as the rows is formed, so the blocks can be as long as accuracy allows.
        return sum_rows(term, subset.shares, subset.y, width=size if dense else dim ** (degree - 1))

    if dense:
        mean = total(lambda shares, y: dot(shares, hermite_features(y, degree)))

        def scatter(shares: Array, y: Array) -> Array:
            scaled = (hermite_features(y, degree) - mean) * jnp.sqrt(shares)[:, None]
            return dot(scaled.T, scaled)

        return _of_matrix(total(scatter), jnp.sqrt(squared_norm(mean)))

    def weighted_features(coefficients: Array, scale: float, shift: Array) -> Array:
        """The features, averaged with weights scale * polynomial + shift."""
        tensor = to_tensor(coefficients, dim, degree)

        def term(shares: Array, y: Array) -> Array:
            values, transpose = jax.vjp(lambda tensor: symmetric_harmonic(tensor, y), tensor)
            return transpose(shares * (scale * values + shift))[0]

        return to_coefficients(total(term))

    mean = weighted_features(jnp.zeros(size), 0.0, jnp.ones(()))

    def apply(vector: Array) -> Array:
        return weighted_features(vector, 1.0, -dot(mean, vector))

    def lanczos_across(found: Array, steps: Array) -> tuple[Array, tuple[Array, Array]]:
        """Lanczos in the space orthogonal to `found`."""

        def deflate(vector: Array) -> Array:
            return vector - dot(found, vector) * found

        start = jax.random.fold_in(key, steps)
        values, vectors = lanczos(lambda vector: deflate(apply(deflate(vector))), size, LEADING, steps, start)
        return vectors[0], (values[0], vectors)

    runs = jnp.array([FIRST_STEPS, LANCZOS_STEPS])
    (_, second), vectors = jax.lax.scan(lanczos_across, jnp.zeros(size), runs)[1]
    top = vectors[0, 0]
    # Lanczos falls short by a share `miss` with probability 1.648 sqrt(size) exp(-sqrt(miss) (2 steps - 1)) at most
    # (Kuczynski and Wozniakowski).
    checks = MAX_GUESSES * (MAX_DEPTH * MAX_DEGREE + 1)
    log_inv_delta = subset.tails.surprise + math.log(1.648 * size**0.5 * checks)
    miss = (log_inv_delta / (2 * LANCZOS_STEPS - 1)) ** 2
    second = jnp.where(miss < 1, jnp.maximum(second, 0) / (1 - miss), jnp.inf)
    return _bounded(apply(top), second, jnp.concatenate([top[None], vectors[1, :-1]]), jnp.sqrt(squared_norm(mean)))


def _of_matrix(matrix: Float[Array, "basis basis"], offset: Float[Array, ""]) -> Spectrum:
    values, vectors = top_eigenpairs(matrix, LEADING)
    return _bounded(dot(matrix, vectors[0]), jnp.maximum(jnp.append(values, 0)[1], 0), vectors, offset)


def _bounded(image: Float[Array, " basis"], across: Array, vectors: Array, offset: Array) -> Spectrum:
    """From the `image` of the first vector, which need not be an eigenvector, and a bound `across` that vector."""
    along = jnp.maximum(dot(vectors[0], image), 0)
    coupling = image - along * vectors[0]
    slack = dot(normalise(coupling), coupling) + ROUNDING * along
    bounds = jnp.stack([jnp.maximum(along, across), across]) + slack
    known = jnp.isfinite(bounds).all() & jnp.isfinite(vectors).all()  # the features of a very wide subset overflow
    return Spectrum(jnp.where(known, bounds, jnp.inf), jnp.where(known, vectors, 0), offset)
