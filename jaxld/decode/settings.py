"""What `list_decode` and `certify` share: their checked options, and the sample on which the trees grow."""

import math
from typing import Any, NamedTuple

from jaxtyping import ArrayLike, PRNGKeyArray

from jaxld._core import arguments
from jaxld._core.padding import FEWEST_ROWS, pad_table
from jaxld._core.rows import Rows
from jaxld._core.sample import Sample, sample_size, span_of, take_sample
from jaxld._core.stage import bucket
from jaxld.decode.worklist import Problem
from jaxld.multifilter import Tails
from jaxld.multifilter.spectral import check_degree, default_degree

ROWS_PER_FEATURE = 100  # of the inliers; with far fewer, the proved margins let no polynomial cut


class Settings(NamedTuple):
    """The checked options of a run of the multifilter tree."""

    alpha: float
    sample_size: int
    degree: int
    heavy: bool
    failure_probability: float

    @classmethod
    def of(cls, rows: Rows, alpha: float, degree: Any, tails: str, failure_probability: Any) -> "Settings":
        if tails not in ("gaussian", "heavy"):
            raise ValueError(f'tails must be "gaussian" or "heavy", not {tails!r}.')
        size = sample_size(rows, alpha)
        span = span_of(rows.x.shape[1], size)
        given = arguments.optional_count("degree", degree)
        check_degree(degree := given or default_degree(size, span, alpha), span)
        if given and given > 1:  # a cut on a polynomial's values needs many inliers for each coefficient
            size = sample_size(rows, alpha, ROWS_PER_FEATURE * math.comb(span + degree, degree))
        return cls(alpha, size, degree, tails == "heavy", arguments.check_failure_probability(failure_probability))


def prepare(
    given: Rows, sigma: ArrayLike | None, settings: Settings, key: PRNGKeyArray
) -> tuple[Rows, Sample, Problem]:
    """The rows, padded where that does no harm; their sample; and that sample as the trees take it."""
    (length, dim), alpha = given.x.shape, settings.alpha
    # A column of zeros has Hermite features of its own from degree 2, which would loosen the certificate.
    rows = pad_table(given) if settings.degree == 1 and span_of(dim, length) == dim else given
    size = min(max(bucket(settings.sample_size, 4), FEWEST_ROWS), len(rows.x))
    sample = take_sample(rows, alpha, sigma, size, key)
    tails = Tails.of(sample.weight, alpha, dim, settings.failure_probability, step=sample.step, heavy=settings.heavy)
    return rows, sample, Problem(sample.x, sample.weight, tails, key)
