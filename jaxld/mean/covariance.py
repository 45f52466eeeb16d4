"""The spread of the rows that the filter kept: their largest variance, and their covariance in compact form.

Both come from the eigenvalues of the covariance or of the Gram matrix, whichever is smaller.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxld._core.linalg import dot, safe_divide, safe_sqrt, top_eigenpairs
from jaxld._core.shapes import Shapes
from jaxld._core.stats import covariance, effective_count
from jaxld.mean.projections import RIDGE, shrinkage


def principal_components(
    offsets: Float[Array, "rows dim"], shares: Float[Array, " rows"]
) -> tuple[Float[Array, " rank"], Float[Array, "rank dim"]]:
    """The variances of centred rows along their principal axes, largest first, and those axes."""
    count, dim = offsets.shape
    if dim <= count:
        return top_eigenpairs(covariance(offsets, shares, jnp.zeros(dim))[1], dim)
    scaled = offsets * jnp.sqrt(shares)[:, None]
    variances, mixes = top_eigenpairs(dot(scaled, scaled.T), count)
    return variances, safe_divide(dot(mixes, scaled), safe_sqrt(variances)[:, None])


def shrunk_covariance(
    offsets: Float[Array, "rows dim"], shares: Float[Array, " rows"], units: Float[Array, " dim"], dim: Array
) -> Shapes:
    """The covariance of rows that are centred and in `units`, with its correlations shrunk towards zero."""
    deviations = safe_sqrt(dot(shares, offsets**2))
    variances, axes = principal_components(safe_divide(offsets, deviations), shares)
    # Axes whose variance is lost in rounding, such as those of padding, are left out of the basis.
    rounding = RIDGE * variances[0]
    resolved = variances > rounding
    identity = shrinkage(effective_count(shares), dim)
    residual = identity + rounding
    shrunk = jnp.where(resolved, (1 - identity) * variances + identity, residual)
    return Shapes(
        units=units * jnp.where(deviations > 0, deviations, 1),
        basis=jnp.where(resolved[:, None], axes, 0),
        axes=jnp.diag(jnp.sqrt(shrunk))[None],
        residuals=residual[None],
        residual_dim=dim - resolved.sum(dtype=float),
        residual_weight=jnp.ones(()),
    )
