"""MultilinearMultifilter (Section 3.7): reduce a multilinear polynomial to quadratic and linear ones."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxld._core.linalg import dot, normalise
from jaxld._core.stage import with_standard_promotion
from jaxld.multifilter.basic import linear_multifilter
from jaxld.multifilter.quadratic import degree2_homogeneous
from jaxld.multifilter.subset import Cut, Stage, Subset
from jaxld.polynomials import homogeneous

FIXINGS = 8


@with_standard_promotion
@jax.jit
def multilinear_multifilter(subset: Subset, tensor: Float[Array, "*dim"], key: PRNGKeyArray) -> Cut:
    """The multifilter for the symmetric multilinear polynomial `tensor(y1, ..., yd)`.

    First Degree2Homogeneous on |tensor(y, ...)|^2. Then all arguments but one are fixed at a row, which leaves a
    linear function for BasicMultifilter. The paper draws those rows at random; here they are the ones on which the
    polynomial is largest, and the fixing is repeated, which is a tensor power step. The better cut is taken.
    """
    unfolded = tensor.reshape(len(tensor), -1)
    cut = degree2_homogeneous(subset, dot(unfolded, unfolded.T), tensor.ndim)

    def fix(_: Array, vectors: Array) -> Array:
        return normalise(jax.grad(lambda vectors: homogeneous(tensor, vectors).sum())(vectors))

    pilot = subset.pilot(key)[: max(FIXINGS, 2**24 // unfolded.shape[1])]
    _, largest = jax.lax.top_k(jnp.abs(homogeneous(tensor, pilot)), min(FIXINGS, len(pilot)))
    directions = jax.lax.fori_loop(0, min(tensor.ndim - 1, 3), fix, normalise(pilot[largest]))
    return cut.or_better(linear_multifilter(subset, directions, Stage.MULTILINEAR, degree=tensor.ndim)[0])
