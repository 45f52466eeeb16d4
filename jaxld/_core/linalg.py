"""Linear algebra that stays accurate in float32 and on any device: products, distances and eigenvectors."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

HUGE = 1e12  # units; sums of squares stay far inside float32's range
LANCZOS_STEPS = 32
Factors = TypeVar("Factors")


def factorise(method: Callable[[Any], Factors], matrix: Any) -> Factors:
    """`method(matrix)`, for one of `jnp.linalg`'s factorisations. Under vmap, a CPU takes one matrix at a time.

    jaxlib would share out the batch, and block a pool thread to wait for it. Once each thread of the pool is waiting
    so, or for another device, the process hangs.
    """
    in_turn = jax.custom_batching.sequential_vmap(lambda one: method(one))
    return jax.lax.platform_dependent(matrix, cpu=in_turn, default=method)


def dot(a: Array, b: Array) -> Array:
    """`a @ b` at full precision: by default a GPU rounds float32 operands to TF32, and a TPU to bfloat16."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def squared_norm(x: Float[Array, "... dim"]) -> Float[Array, "..."]:
    return jnp.sum(x * x, axis=-1)


def safe_divide(a: Array, b: Array) -> Array:
    """`a / b`, and zero with a zero derivative where `b` is not positive."""
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


def safe_sqrt(square: Array) -> Array:
    """The square root, and zero with a zero derivative where `square` is not positive."""
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)


def rounding_error(x: Float[Array, "... dim"]) -> Float[Array, "..."]:
    """How far rounding may have moved each point."""
    return 4 * jnp.finfo(x.dtype).eps * safe_sqrt(squared_norm(x))


def normalise(x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    """Unit vectors; zero stays zero."""
    x = safe_divide(x, jnp.abs(x).max(-1, keepdims=True))
    return safe_divide(x, safe_sqrt(squared_norm(x))[..., None])


class Anchored(NamedTuple):
    """Points, and their offsets from a pivot that lies among them. Squares of offsets lose less to rounding."""

    points: Float[Array, "count dim"]
    pivot: Float[Array, " dim"]
    offsets: Float[Array, "count dim"]
    lengths: Float[Array, " count"]  # squared

    @classmethod
    def at(cls, pivot: Array, points: Array) -> "Anchored":
        offsets = points - pivot[None]
        return cls(points, pivot, offsets, squared_norm(offsets))


class _Distances(NamedTuple):
    squares: Float[Array, "k rows"]
    unresolved: Bool[Array, " k"]


def squared_distances(
    centres: Float[Array, "k dim"], rows: Anchored, smallest: Float[Array, " k"] | None = None
) -> Float[Array, "k rows"]:
    """All squared distances, with errors that are small beside each centre's `smallest` one of interest.

    One matrix product about the pivot does the work. It cancels badly for a row that is much nearer to its centre
    than to the pivot, so such centres are redone by direct differences. Without `smallest`, the centres are among
    the rows, and every distance is of interest but a centre's own.
    """
    own = Anchored.at(rows.pivot, centres)
    products, lengths = dot(-2 * own.offsets, rows.offsets.T), own.lengths[:, None] + rows.lengths
    limit = 8192 * jnp.finfo(centres.dtype).eps * own.lengths
    if smallest is None:
        unresolved = jnp.sum(products + lengths < limit[:, None], axis=1, dtype=centres.dtype) > 1
    else:
        unresolved = smallest < limit

    def by_differences(state: _Distances) -> _Distances:
        j = jnp.argmax(state.unresolved)
        return _Distances(
            state.squares.at[j].set(squared_norm(rows.points - centres[j])), state.unresolved.at[j].set(False)
        )

    # The lengths are added last, so that XLA can fuse that step with whatever uses the distances.
    products = jax.lax.while_loop(
        lambda state: state.unresolved.any(), by_differences, _Distances(products, unresolved)
    )[0]
    return jnp.maximum(products + jnp.where(unresolved[:, None], 0, lengths), 0)


def max_and_argmax(scores: Float[Array, "k rows"]) -> tuple[Float[Array, " rows"], Int[Array, " rows"]]:
    """Along the first axis. With `jnp.argmax`, a warm call of `learn_mixture` takes 60% longer on a CPU."""
    top, places = scores.max(0), jnp.arange(len(scores), dtype=scores.dtype)[:, None]
    return top, jnp.where(scores >= top, places, len(scores) - 1).min(0).astype(int)


def top_eigenpairs(matrix: Float[Array, "n n"], count: int) -> tuple[Float[Array, " k"], Float[Array, "k n"]]:
    """Up to `count` eigenvalues of a symmetric matrix, largest first, and their eigenvectors as rows."""
    values, vectors = factorise(jnp.linalg.eigh, matrix)
    return values[::-1][:count], vectors.T[::-1][:count]


def subspace_iteration(apply: Callable[[Array], Array], start: Float[Array, "k n"], steps: int) -> Float[Array, "k n"]:
    """Orthonormal rows that about span an operator's top k eigenvectors. `apply` maps each row."""

    def power_step(_: Array, axes: Array) -> Array:
        return factorise(jnp.linalg.qr, normalise(apply(axes)).T)[0].T

    return jax.lax.fori_loop(0, steps, power_step, start)


class _Krylov(NamedTuple):
    basis: Float[Array, "steps size"]
    projected: Float[Array, "steps steps"]  # the operator in that basis
    vector: Float[Array, " size"]  # the next to join it


def lanczos(
    apply: Callable[[Array], Array], size: int, count: int, steps: ArrayLike, key: PRNGKeyArray
) -> tuple[Float[Array, " k"], Float[Array, "k size"]]:
    """The top Ritz pairs of a positive semi-definite operator, from a random start, in up to `LANCZOS_STEPS`.

    The values are infinite if the operator overflows. A vector is zero where the operator has too small a rank.
    """

    def extend(i: Array, state: _Krylov) -> _Krylov:
        basis, image = state.basis.at[i].set(state.vector), apply(state.vector)
        overlaps = dot(basis, image)
        rest = image - dot(overlaps, basis)
        rest -= dot(dot(basis, rest), basis)
        # Once the Krylov space is exhausted the rest is rounding error, and not orthogonal to the basis.
        scale = jnp.abs(image).max()  # unscaled, both squares could overflow
        exhausted = squared_norm(rest / scale) <= (8 * jnp.finfo(rest.dtype).eps) ** 2 * squared_norm(image / scale)
        projected = state.projected.at[i].set(overlaps).at[:, i].set(overlaps)
        return _Krylov(basis, projected, jnp.where(exhausted, 0, normalise(rest)))

    vector = normalise(jax.random.normal(key, (size,)))
    start = _Krylov(jnp.zeros((LANCZOS_STEPS, size)), jnp.zeros((LANCZOS_STEPS, LANCZOS_STEPS)), vector)
    basis, projected, _ = jax.lax.fori_loop(0, steps, extend, start)
    values, mixes = top_eigenpairs(projected, count)
    return jnp.where(jnp.isfinite(projected).all(), values, jnp.inf), normalise(dot(mixes, basis))
