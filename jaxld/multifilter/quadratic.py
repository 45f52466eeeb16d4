"""Degree2Homogeneous (Section 3.6): a quadratic form is a sum of squares of linear ones, so cut along those."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxld._core.linalg import factorise
from jaxld._core.stage import with_standard_promotion
from jaxld.multifilter.basic import linear_multifilter
from jaxld.multifilter.subset import Cut, Stage, Subset

DIRECTIONS = 4


@with_standard_promotion
@jax.jit(static_argnames="degree")
def degree2_homogeneous(subset: Subset, matrix: Float[Array, "dim dim"], degree: int = 2) -> Cut:
    """The multifilter for the polynomial `y @ matrix @ y`: BasicMultifilter along its leading eigenvectors.

    `degree` is that of the certificate which the cut should shrink.
    """
    values, vectors = factorise(jnp.linalg.eigh, matrix)
    leading = vectors.T[jnp.argsort(-jnp.abs(values))[:DIRECTIONS]]
    return linear_multifilter(subset, leading, Stage.QUADRATIC, degree=degree)[0]
