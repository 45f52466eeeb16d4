"""A shifted Gaussian that low moments cannot reveal (Lemma 5.5, Theorem 5.7)."""

import math

import numpy as np
from jaxtyping import Float, PRNGKeyArray
from numpy.polynomial import HermiteE, Legendre, Polynomial
from numpy.random import Generator
from numpy.typing import ArrayLike

from jaxld._core.arguments import check_alpha, check_counts
from jaxld.datasets._sampling import blobs, generator, shuffle, sphere, split_rows, until_enough
from jaxld.datasets._search import largest_valid
from jaxld.datasets.samples import CorruptedSample

MAX_MOMENTS = 10  # by then the shift is all but gone: 3e-5 at alpha = 0.01
_INTERVAL = np.linspace(-1, 1, 4001)


class MomentMatchingDensity:
    """Lemma 5.5's A = alpha N(distance, 1) + (1 - alpha) E, whose first `moments` moments are those of N(0, 1).

    E is the standard density plus a polynomial p on [-1, 1], which cancels the shifted Gaussian's moments. `distance`
    is the largest at which E is non-negative. It grows as alpha^(-1 / moments), but with a constant that falls
    quickly with `moments`. The lemma's further bound, that E is at most twice the standard density, is not imposed.
    """

    def __init__(self, alpha: float, moments: int) -> None:
        check_alpha(alpha, 0.5)
        check_counts(moments=moments)
        if moments > MAX_MOMENTS:
            raise ValueError(f"moments must be at most {MAX_MOMENTS}, got {moments}.")
        self.alpha = float(alpha)
        # E He_j(mu + Z) = mu^j, so a Legendre polynomial's Hermite coefficients give its mean as a polynomial in mu.
        means = [Polynomial(Legendre.basis(i).convert(kind=HermiteE).coef) for i in range(moments + 1)]
        gains = [(i + 0.5) * (mean - mean(0)) for i, mean in enumerate(means)]

        def correction(distance: float) -> Legendre:
            # Claim 5.6 lacks the factor 1 / (1 - alpha).
            return Legendre([-self.alpha / (1 - self.alpha) * gain(distance) for gain in gains])

        floor = -_normal_pdf(_INTERVAL)
        self.distance = largest_valid(lambda mu: bool(np.all(correction(mu)(_INTERVAL) >= floor)), 1 / self.alpha)
        self._correction = correction(self.distance)

    def pdf(self, t: ArrayLike) -> Float[np.ndarray, "*shape"]:
        """The density of A."""
        return self.alpha * _normal_pdf(np.subtract(t, self.distance)) + (1 - self.alpha) * self.junk_pdf(t)

    def junk_pdf(self, t: ArrayLike) -> Float[np.ndarray, "*shape"]:
        """The density of E."""
        t = np.asarray(t, float)
        return np.maximum(_normal_pdf(t) + (np.abs(t) <= 1) * self._correction(np.clip(t, -1, 1)), 0)

    def sample_junk(self, rng: Generator, count: int) -> Float[np.ndarray, " count"]:
        """Draws from E, by rejection from N(0, 1)."""
        ceiling = np.max(self.junk_pdf(_INTERVAL) / _normal_pdf(_INTERVAL))

        def survivors(proposals: int) -> np.ndarray:
            t = rng.standard_normal(proposals)
            return t[rng.random(proposals) * ceiling * _normal_pdf(t) < self.junk_pdf(t)]

        return until_enough(count, survivors)


def hidden_direction(key: PRNGKeyArray, rows: int, dim: int, alpha: float, moments: int) -> CorruptedSample:
    """Theorem 5.7's instance: `MomentMatchingDensity` along one random direction, and N(0, 1) along the others.

    The inliers are N(mean, I), and `alpha` is at most 1/2. No polynomial of degree up to `moments` has a different
    expectation on these rows than on N(0, I).
    """
    check_counts(rows=rows, dim=dim)
    density, rng = MomentMatchingDensity(alpha, moments), generator(key)
    inliers, count = split_rows(rows, alpha)
    direction = sphere(rng, 1, dim)[0]
    mean = (density.distance * direction).astype(np.float32)
    junk = rng.standard_normal((count, dim))
    junk += np.outer(density.sample_junk(rng, count) - junk @ direction, direction)
    x, is_inlier = shuffle(rng, blobs(rng, inliers, mean[None]), junk)
    return CorruptedSample(x, is_inlier, mean, float(alpha))


def _normal_pdf(t: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return np.exp(-(t**2) / 2) / math.sqrt(2 * math.pi)
