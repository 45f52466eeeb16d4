"""What each degree of `list_decode` can be expected to certify, and at what cost."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from jaxld._core.arguments import check_alpha, check_positive
from jaxld._core.linalg import LANCZOS_STEPS
from jaxld.multifilter import Tails
from jaxld.multifilter.certificate import displacement
from jaxld.multifilter.spectral import highest_degree, is_dense
from jaxld.polynomials import basis_size


class DegreeOutlook(NamedTuple):
    """A forecast for one degree.

    Attributes:
        degree: the highest degree used.
        radius: in sigmas, when the rows as a whole look like one Gaussian, so that nothing can be cut.
        features: the number of Hermite features of that degree.
        multiplications: in one spectral check of all the rows at that degree.
    """

    degree: int
    radius: float
    features: int
    multiplications: int


def degree_outlook(alpha: float, rows: int, dim: int, up_to: int = 4) -> list[DegreeOutlook]:
    """A forecast, not a bound, for each degree that `list_decode` accepts at this shape, up to `up_to`.

    It is the certificate's formula at the top eigenvalue that sampling alone gives. That is the Marchenko-Pastur edge,
    or the weight of the single longest row where the features' heavy tails make that larger.
    """
    check_alpha(alpha)
    check_positive(rows=rows, dim=dim, up_to=up_to)
    tails = Tails.of(jnp.array([1 / rows]), alpha, dim)
    longest = dim + 2 * math.sqrt(dim * math.log(rows)) + math.log(rows)
    outlooks, best = [], math.inf
    for degree in range(1, min(up_to, highest_degree(dim)) + 1):
        features = basis_size(dim, degree)
        eigenvalue = max((1 + math.sqrt(features / rows)) ** 2, 1 + longest**degree / math.factorial(degree) / rows)
        best = min(best, float(displacement(eigenvalue, math.sqrt(features / rows), 1 / alpha - 1, degree)))
        per_row = features**2 if is_dense(rows, dim, degree) else 4 * LANCZOS_STEPS * dim**degree
        outlooks.append(DegreeOutlook(degree, best + float(tails.shift(jnp.ones(()))), features, rows * per_row))
    return outlooks
