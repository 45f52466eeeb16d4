"""The last step of the paper's mixture learners: a robust mean for each class of hypotheses, in all the columns."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxld._core.linalg import safe_divide, safe_sqrt
from jaxld._core.rows import Rows
from jaxld._core.sample import Sample
from jaxld._core.shapes import chi_square_cutoff, score_rows
from jaxld._core.stage import stage
from jaxld._core.stats import effective_count, gaussian_edge, moments, widest_spread
from jaxld.mean.filter import trimmed_share
from jaxld.mean.spectral import Limits, spectral_filter
from jaxld.search import SLACK, Averages

FILTERED = 0.25  # of a class's rows at most
FARTHEST = 100  # typical distances; a row is clipped there, so that it cannot overflow the filter's powers


@stage()
def class_means(rows: Rows, sample: Sample, reduced: Sample, classes: Averages, key: PRNGKeyArray) -> Averages:
    """Rows go to their likeliest class. Each class is then filtered in all the columns, and must come out round."""
    frame, (centres, variances, mass) = sample.frame, classes
    length, count = len(mass), jnp.sum(mass > 0)
    sigmas = jnp.maximum(safe_sqrt(variances), 1e-12)
    scores, within = score_rows(
        centres, sigmas, jnp.sqrt(chi_square_cutoff(reduced.frame.dim)) * sigmas, None, reduced.x
    )
    scores = jnp.where(within, scores + jnp.log(mass)[:, None], -jnp.inf)
    label = jnp.where((scores.max(0) > -jnp.inf) & (sample.weight > 0), scores.argmax(0), -1)
    centres = moments(sample.x, sample.weight, label, length)[1]

    def filter_class(j: Array, label: Array) -> Array:
        own = jnp.where(label == j, sample.weight, 0)
        kept = _kept_rows(sample.x - centres[j], safe_divide(own, own.sum()), sigmas[j], frame.dim)
        return jnp.where((label == j) & ~kept, -1, label)

    label = jax.lax.fori_loop(0, count, filter_class, label)
    least = widest_spread(sample.x, jnp.where(label < 0, 0, sample.weight), label, length, frame.dim, key).least
    x, weight = sample.as_given(rows)
    mass, means, variances = moments(x, jnp.where(label < 0, 0, weight), label, length)
    return Averages(means, variances, jnp.where(least <= SLACK * safe_sqrt(variances), mass, 0))


def _kept_rows(
    offsets: Float[Array, "rows span"], shares: Float[Array, " rows"], sigma: Float[Array, ""], dim: Array
) -> Bool[Array, " rows"]:
    """The rows that keep most of their weight. Little is trimmed, or any shape would come out round."""
    count, typical = jnp.maximum(effective_count(shares), 1), sigma * dim**0.5
    points = jnp.where(shares[:, None] > 0, jnp.clip(offsets / typical, -FARTHEST, FARTHEST), 0)
    trimmed, variance = trimmed_share(FILTERED, count, dim), gaussian_edge(dim, count) ** 2 / dim
    limits = Limits(trimmed, least_after_trim=1 - FILTERED, least_after_cut=1 - FILTERED, variance=variance)
    return spectral_filter(points, shares, count, limits).weight > shares / 2
