"""Matrix products, distances and eigensolvers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

LANCZOS_STEPS = 32


def dot(a: Array, b: Array) -> Array:
    """`a @ b` at full precision: by default a GPU rounds float32 operands to TF32, and a TPU to bfloat16."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def squared_norm(x: Float[Array, "... dim"]) -> Float[Array, "..."]:
    return jnp.sum(x * x, axis=-1)


def divide(a: Array, b: Array) -> Array:
    """`a / b`, and zero with a zero derivative where `b` is not positive."""
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


def root(square: Array) -> Array:
    """The square root, and zero with a zero derivative where `square` is not positive."""
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)


def normalise(x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    """Unit vectors; zero stays zero."""
    x = divide(x, jnp.abs(x).max(-1, keepdims=True))
    return divide(x, root(squared_norm(x))[..., None])


def squared_distances(
    centres: Float[Array, "k dim"], x: Float[Array, "rows dim"], *, among: bool = False
) -> Float[Array, "k rows"]:
    """All squared distances, each to a small relative error however far the centres lie apart.

    One matrix product about the first centre does the work. It cancels badly for a row that is much nearer to its
    centre than to the first, so such centres are redone by direct differences. If the centres are
    `among` the rows, each one's distance to itself is left rough.
    """
    offsets, y = centres - centres[0], x - centres[0]
    lengths = squared_norm(offsets)
    squares = lengths[:, None] + squared_norm(y) - 2 * dot(offsets, y.T)
    limit = 8192 * jnp.finfo(x.dtype).eps * lengths
    unresolved = jnp.sum(squares < limit[:, None], axis=1, dtype=x.dtype) > 1 if among else squares.min(1) < limit

    def redo(state: tuple[Array, Array]) -> tuple[Array, Array]:
        squares, unresolved = state
        j = jnp.argmax(unresolved)
        return squares.at[j].set(squared_norm(x - centres[j])), unresolved.at[j].set(False)

    return jax.lax.while_loop(lambda state: state[1].any(), redo, (squares, unresolved))[0]


def top_eigenpairs(matrix: Float[Array, "n n"], count: int) -> tuple[Float[Array, " k"], Float[Array, "k n"]]:
    """Up to `count` eigenvalues of a symmetric matrix, largest first, and their eigenvectors as rows."""
    values, vectors = jnp.linalg.eigh(matrix)
    return values[::-1][:count], vectors.T[::-1][:count]


def lanczos(
    apply: Callable[[Array], Array], size: int, count: int, key: PRNGKeyArray
) -> tuple[Float[Array, " k"], Float[Array, "k size"]]:
    """The top Ritz pairs of a positive semi-definite operator, from a random start."""

    def extend(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        basis, projected, vector = state
        basis = basis.at[i].set(vector)
        image = apply(vector)
        overlaps = dot(basis, image)
        rest = image - dot(overlaps, basis)
        rest -= dot(dot(basis, rest), basis)
        # Once the Krylov space is exhausted the rest is rounding error, and not orthogonal to the basis.
        exhausted = squared_norm(rest) <= (8 * jnp.finfo(rest.dtype).eps) ** 2 * squared_norm(image)
        return basis, projected.at[i].set(overlaps).at[:, i].set(overlaps), jnp.where(exhausted, 0, normalise(rest))

    start = (
        jnp.zeros((LANCZOS_STEPS, size)),
        jnp.zeros((LANCZOS_STEPS,) * 2),
        normalise(jax.random.normal(key, (size,))),
    )
    basis, projected, _ = jax.lax.fori_loop(0, LANCZOS_STEPS, extend, start)
    values, mixes = top_eigenpairs(projected, count)
    return values, normalise(dot(mixes, basis))


def principal_axes(
    y: Float[Array, "rows dim"], count: int, key: PRNGKeyArray, mean: Float[Array, " dim"]
) -> Float[Array, "k dim"]:
    """As rows, about the top `count` eigenvectors of y.T y - mean mean.T; by subspace iteration if that is large."""
    dim = y.shape[1]
    if dim <= max(256, 2 * count):
        return top_eigenpairs(dot(y.T, y) - mean[:, None] * mean, count)[1]

    def apply(axes: Array) -> Array:
        return dot(dot(axes, y.T), y) - dot(axes, mean)[:, None] * mean

    def sharpen(_: Array, axes: Array) -> Array:
        return jnp.linalg.qr(normalise(apply(axes)).T)[0].T

    axes = jax.lax.fori_loop(0, 5, sharpen, jax.random.normal(key, (count, dim)))
    return dot(top_eigenpairs(dot(apply(axes), axes.T), count)[1], axes)
