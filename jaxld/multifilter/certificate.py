"""How far the inliers' mean can lie from a subset's mean, given the spectral check."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxld._core.linalg import dot, factorise
from jaxld._core.stage import with_standard_promotion
from jaxld.multifilter.spectral import Spectrum
from jaxld.multifilter.subset import Subset
from jaxld.polynomials import hermite, to_tensor


@with_standard_promotion
@jax.jit(static_argnames="degree")
def certificate(subset: Subset, spectrum: Spectrum, degree: int) -> Float[Array, ""]:
    """A radius, in sigmas, around the subset's mean that holds the true mean if the subset holds the inliers."""
    top, rest = spectrum.bounds
    if degree > 1:
        # Only polynomials of a single direction matter, and those may have little in common with the top one.
        overlap = stretch(to_tensor(spectrum.vectors[0], subset.y.shape[1], degree), 1)
        top = rest + overlap * (top - rest)
    distance = displacement(top, spectrum.offset, subset.odds, degree)
    return jnp.where(jnp.isnan(distance), jnp.inf, distance) + subset.tails.shift(subset.kept)


def stretch(tensor: Float[Array, "*dim"], slots: int) -> Float[Array, ""]:
    """The largest squared norm of a symmetric tensor once `slots` of its arguments are fixed at a unit tensor."""
    unfolded = tensor.reshape(len(tensor) ** min(slots, tensor.ndim - slots), -1)
    return factorise(jnp.linalg.eigvalsh, dot(unfolded, unfolded.T))[-1]


def displacement(eigenvalue: ArrayLike, offset: ArrayLike, odds: ArrayLike, degree: int) -> Float[Array, ""]:
    """How far from the mean any part of the rows can be centred, if the rest outweigh it by `odds`.

    Along the displacement, the part cannot lift the Hermite polynomial h of this degree above a level L on average.
    Past its last crossing of the rows' own average, h is convex and increasing, so Jensen's inequality puts the
    part's centre below the last root of h = L. Nothing is assumed of the part's shape.
    """
    if degree == 1:
        return jnp.sqrt(eigenvalue * odds)
    level = offset + jnp.sqrt(eigenvalue * jnp.maximum(odds, 1))
    last_root = float(np.polynomial.hermite_e.hermeroots([0] * degree + [1]).real.max())

    def halve(_: Array, bracket: Array) -> Array:
        middle = bracket.mean()
        return jnp.where(hermite(middle, degree)[-1] < level, bracket.at[0].set(middle), bracket.at[1].set(middle))

    beyond = last_root + (level * math.factorial(degree) ** 0.5) ** (1 / degree)
    found = jax.lax.fori_loop(0, 20, halve, jnp.array([last_root, beyond]))[1]
    return jnp.where(jnp.isfinite(level), found, jnp.inf)  # the features of a very wide subset overflow
