"""HarmonicMultifilter (Section 3.8): cut a subset on which a harmonic polynomial varies more than on inliers."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxld._core.blocks import map_rows
from jaxld._core.stage import with_standard_promotion
from jaxld.multifilter.basic import basic_multifilter
from jaxld.multifilter.certificate import stretch
from jaxld.multifilter.multilinear import multilinear_multifilter
from jaxld.multifilter.subset import Cut, Stage, Subset
from jaxld.polynomials import harmonic


@with_standard_promotion
@jax.jit
def harmonic_multifilter(subset: Subset, tensor: Float[Array, "*dim"], radius: ArrayLike, key: PRNGKeyArray) -> Cut:
    """The multifilter for the harmonic polynomial of a unit `tensor`, if the inliers' mean is within `radius`.

    First MultilinearMultifilter, then BasicMultifilter on the polynomial's own values. Heavy-tailed inliers get only
    the first, since nothing bounds a polynomial's variance on them.
    """
    cut = multilinear_multifilter(subset, tensor, key)
    if subset.tails.heavy:
        return cut
    degree = tensor.ndim
    values = map_rows(lambda y: harmonic(tensor, y), subset.y, width=tensor.size // len(tensor))
    values = values[None] / jnp.sqrt(variance_bound(tensor, radius))
    monomials = math.prod((subset.tails.dim + i) / i for i in range(1, degree + 1))  # of this degree or less
    margins = subset.tails.variance_margins(monomials)
    return cut.otherwise(basic_multifilter(subset, values, margins, Stage.HARMONIC)[0])


def variance_bound(tensor: Float[Array, "*dim"], radius: ArrayLike) -> Float[Array, ""]:
    """Bounds the polynomial's variance on every Gaussian with mean within `radius` and covariance at most I.

    Lemma 3.24 with the mean's j-th power replaced by the j-th Hermite moment, which a flat Gaussian also inflates.
    """
    degree, dim = tensor.ndim, len(tensor)
    total = jnp.sum(tensor**2)
    for j in range(1, degree):
        pairings = (math.perm(j, 2 * i) / (math.factorial(i) * 2**i) for i in range(j // 2 + 1))
        moment = sum(count * dim ** (i / 2) * radius ** (j - 2 * i) for i, count in enumerate(pairings))
        total += math.comb(degree, j) * stretch(tensor, j) * moment**2 / math.factorial(j)
    return total
