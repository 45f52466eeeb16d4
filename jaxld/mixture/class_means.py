"""The last step of the paper's mixture learners: a robust mean for each class of hypotheses, in all the columns."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jaxld._core.linalg import root
from jaxld._core.rows import Rows
from jaxld._core.sample import Sample
from jaxld._core.shapes import gate, score_rows
from jaxld._core.stage import stage
from jaxld._core.stats import moments, widest_spread
from jaxld.fit import SLACK, Averages
from jaxld.mean.filter import spectral_filter

FILTERED = 0.25  # of a class's rows at most


@stage("length")
def class_means(
    rows: Rows, sample: Sample, reduced: Sample, label: Int[Array, " rows"], length: int, key: PRNGKeyArray
) -> Averages:
    """Rows go to their likeliest class. Each class is then filtered in all the columns, and must come out round."""
    frame, count, (filter_key, key) = sample.frame, label.max() + 1, jax.random.split(key)
    mass, centres, variances = moments(reduced.x, sample.weight, label, length)
    sigmas = jnp.maximum(root(variances), 1e-12)
    scores, within = score_rows(centres, sigmas, jnp.sqrt(gate(reduced.frame.dim)) * sigmas, None, reduced.x)
    scores = jnp.where(within, scores + jnp.log(mass)[:, None], -jnp.inf)
    label = jnp.where((scores.max(0) > -jnp.inf) & (sample.weight > 0), scores.argmax(0), -1)
    centres = moments(sample.x, sample.weight, label, length)[1]

    def filter_class(j: Array, label: Array) -> Array:
        own = jnp.where(label == j, sample.weight, 0)
        problem = sample.x, own, centres[j], FILTERED * own.sum(), sigmas[j], frame.dim, filter_key
        kept = spectral_filter(*problem, lenient=True).weight  # or it would trim any shape into a sphere
        return jnp.where((label == j) & (kept == 0), -1, label)

    label = jax.lax.fori_loop(0, count, filter_class, label)
    least = widest_spread(sample.x, jnp.where(label < 0, 0, sample.weight), label, length, frame.dim, key).least
    x, weight = sample.as_given(rows)
    mass, means, variances = moments(x, jnp.where(label < 0, 0, weight), label, length)
    return Averages(means, variances, jnp.where(least <= SLACK * root(variances), mass, 0))
