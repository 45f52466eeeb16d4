"""Corollary 5.3: for three families, a distance u with P(|v . (X - mean)| >= u) <= alpha / 20 for every unit v."""

import math

from jaxld._core.arguments import check_alpha, check_positive


def subgaussian_u(alpha: float, sigma: float = 1.0) -> float:
    """sigma sqrt(2 ln(40 / alpha)), for sub-Gaussian data such as a Gaussian with covariance at most sigma^2 I.

    Each of the two tails has mass at most exp(-u^2 / (2 sigma^2)).
    """
    check_alpha(alpha)
    check_positive(sigma=sigma)
    return sigma * math.sqrt(2 * math.log(40 / alpha))


def bounded_covariance_u(alpha: float, sigma: float = 1.0) -> float:
    """sigma sqrt(20 / alpha), for any data with covariance at most sigma^2 I, by Chebyshev's inequality."""
    check_positive(sigma=sigma)
    return sigma * bounded_moment_u(alpha, order=2, bound=1.0)


def bounded_moment_u(alpha: float, order: float, bound: float) -> float:
    """(20 bound / alpha)^(1 / order), for data with E |v . (X - mean)|^order <= bound, by Markov's inequality."""
    check_alpha(alpha)
    check_positive(order=order, bound=bound)
    return (20 * bound / alpha) ** (1 / order)
