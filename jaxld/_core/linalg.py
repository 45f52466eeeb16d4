"""Matrix products, distances and eigensolvers."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

HUGE = 1e12  # units; sums of squares stay far inside float32's range
LANCZOS_STEPS = 32
Factors = TypeVar("Factors")
Tables = TypeVar("Tables")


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


def divide(a: Array, b: Array) -> Array:
    """`a / b`, and zero with a zero derivative where `b` is not positive."""
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


def root(square: Array) -> Array:
    """The square root, and zero with a zero derivative where `square` is not positive."""
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)


def rounding(x: Float[Array, "... dim"]) -> Float[Array, "..."]:
    """How far rounding may have moved each point."""
    return 4 * jnp.finfo(x.dtype).eps * root(squared_norm(x))


def normalise(x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    """Unit vectors; zero stays zero."""
    x = divide(x, jnp.abs(x).max(-1, keepdims=True))
    return divide(x, root(squared_norm(x))[..., None])


class Anchored(NamedTuple):
    """Points with their offsets from a pivot, ready for `squared_distances`."""

    points: Float[Array, "count dim"]
    pivot: Float[Array, " dim"]
    offsets: Float[Array, "count dim"]
    lengths: Float[Array, " count"]  # squared

    @classmethod
    def at(cls, pivot: Array, points: Array) -> "Anchored":
        offsets = points - pivot[None]
        return cls(points, pivot, offsets, squared_norm(offsets))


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

    products = redo(products, unresolved, lambda j: squared_norm(rows.points - centres[j]))
    return jnp.maximum(products + jnp.where(unresolved[:, None], 0, lengths), 0)


def redo(tables: Tables, wrong: Bool[Array, " k"], entries: Callable[[Array], Tables]) -> Tables:
    """`tables`, with `entries(j)` at each place `j` that is `wrong`. The other places cost nothing."""

    def mend(state: tuple[Tables, Array]) -> tuple[Tables, Array]:
        tables, left = state
        j = jnp.argmax(left).astype(jnp.uint32)  # unsigned, so that indexing needs no code for negatives
        tables = jax.tree.map(lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, j, 0), tables, entries(j))
        return tables, left & (jnp.arange(len(left)) != j)

    return jax.lax.while_loop(lambda state: state[1].any(), mend, (tables, wrong))[0]


def peak(scores: Float[Array, "k rows"]) -> tuple[Float[Array, " rows"], Int[Array, " rows"]]:
    """Each column's maximum and its first place. On CPU two plain reductions are several times faster than argmax."""
    top, places = scores.max(0), jnp.arange(len(scores), dtype=scores.dtype)[:, None]
    return top, jnp.where(scores >= top, places, len(scores) - 1).min(0).astype(int)


def top_eigenpairs(matrix: Float[Array, "n n"], count: int) -> tuple[Float[Array, " k"], Float[Array, "k n"]]:
    """Up to `count` eigenvalues of a symmetric matrix, largest first, and their eigenvectors as rows."""
    values, vectors = factorise(jnp.linalg.eigh, matrix)
    return values[::-1][:count], vectors.T[::-1][:count]


def by_squaring(matrix: Float[Array, "n n"], count: int) -> tuple[Float[Array, " k"], Float[Array, "k n"]]:
    """About `top_eigenpairs` of a covariance. Each value is an upper bound on it across the vectors before.

    A power's Frobenius norm bounds its top eigenvalue, and its root is too large by under n^(1 / 1024).
    """
    scale, identity = jnp.abs(matrix).max() + 1e-30, jnp.eye(len(matrix))

    def square(power: Array, _: None) -> tuple[Array, Array]:
        norm = jnp.sqrt(jnp.sum(power**2))
        return dot(power, power) / norm**2, norm

    def take_top(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        power, norms = jax.lax.scan(square, left + 1e-12 * identity, length=10)
        vector = normalise(power[jnp.argmax(jnp.diag(power))])
        across = identity - jnp.outer(vector, vector)
        return dot(dot(across, left), across), (scale * jnp.prod(norms**0.5 ** jnp.arange(10)), vector)

    return jax.lax.scan(take_top, matrix / scale, length=count)[1]


def top_component(
    gram: Float[Array, "n n"], shares: Float[Array, " n"], start: Array, steps: int
) -> Float[Array, " n"]:
    """Points' coordinates along their top principal axis, up to a factor, by power iteration on their Gram matrix."""
    means = dot(gram, shares)
    centred = gram - means[:, None] - means[None] + dot(shares, means)

    def sharpen(_: Array, along: Array) -> Array:
        return dot(centred, shares * divide(along, root(dot(shares, along**2))))

    return jax.lax.fori_loop(0, steps, sharpen, start)


def lanczos(
    apply: Callable[[Array], Array], size: int, count: int, steps: ArrayLike, key: PRNGKeyArray
) -> tuple[Float[Array, " k"], Float[Array, "k size"]]:
    """The top Ritz pairs of a positive semi-definite operator, from a random start, in up to `LANCZOS_STEPS`.

    The values are infinite if the operator overflows. A vector is zero where the operator has too small a rank.
    """

    def extend(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        basis, projected, vector = state
        basis = basis.at[i].set(vector)
        image = apply(vector)
        overlaps = dot(basis, image)
        rest = image - dot(overlaps, basis)
        rest -= dot(dot(basis, rest), basis)
        # Once the Krylov space is exhausted the rest is rounding error, and not orthogonal to the basis.
        scale = jnp.abs(image).max()  # unscaled, both squares could overflow
        exhausted = squared_norm(rest / scale) <= (8 * jnp.finfo(rest.dtype).eps) ** 2 * squared_norm(image / scale)
        return basis, projected.at[i].set(overlaps).at[:, i].set(overlaps), jnp.where(exhausted, 0, normalise(rest))

    start = (
        jnp.zeros((LANCZOS_STEPS, size)),
        jnp.zeros((LANCZOS_STEPS,) * 2),
        normalise(jax.random.normal(key, (size,))),
    )
    basis, projected, _ = jax.lax.fori_loop(0, steps, extend, start)
    values, mixes = top_eigenpairs(projected, count)
    return jnp.where(jnp.isfinite(projected).all(), values, jnp.inf), normalise(dot(mixes, basis))
