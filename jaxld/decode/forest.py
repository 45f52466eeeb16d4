"""The multifilter trees of a sample, one for each root at each guess of sigma."""

from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from tqdm import tqdm

from jaxld._core.sample import Sample
from jaxld._core.stage import bucket, stage
from jaxld.decode.naive import Roots, naive_clustering
from jaxld.decode.tree import Tree
from jaxld.decode.walk import Forest, Problem, run_compiled, run_worklist
from jaxld.multifilter import Tails

LANES = 4
LANE_NUMBERS = 2**26  # in the copies of the sample that one batch of steps makes


@stage("heavy")
def tails_of(sample: Sample, alpha: ArrayLike, failure_probability: ArrayLike, heavy: bool) -> Tails:
    return Tails.of(sample.weight, alpha, sample.frame.dim, failure_probability, step=sample.step, heavy=heavy)


def plant(sample: Sample, guesses: Float[Array, " guesses"], tails: Tails, alpha: float, key: PRNGKeyArray) -> Roots:
    probed = min(len(sample.x), max(8192, bucket(160 / alpha, 4)))  # the density test then knows a weight to 8%
    capacity = _capacity(sample, alpha)
    return naive_clustering(sample.x, sample.weight, guesses, tails, key, capacity=capacity, batch_size=probed)


def grow_forest(
    sample: Sample,
    roots: Roots,
    tails: Tails,
    alpha: float,
    degree: int,
    key: PRNGKeyArray,
    *,
    compiled: bool,
    progress: bool = False,
) -> tuple[Forest, Tree | None]:
    """The leaves, and the record of the walk unless it is `compiled`."""
    problem = Problem(sample.x, sample.weight, roots, tails, key)
    limits = degree, _capacity(sample, alpha), _lanes(sample, degree)
    if compiled:
        return run_compiled(problem, *limits), None
    with tqdm(desc="multifilter", unit=" subsets", disable=not progress) as bar:
        return run_worklist(problem, *limits, float(sample.frame.unit), bar.update)


def _capacity(sample: Sample, alpha: float) -> int:
    return min(bucket(4 / alpha + 16), 1024) * (2 if sample.sigma is None else 1)


def _lanes(sample: Sample, degree: int) -> int:
    """How many nodes of the guesses' trees are stepped together, under vmap.

    At a higher degree every node would pay for what few need.
    """
    if sample.sigma is not None or degree > 1:
        return 1
    return max(min(LANES, LANE_NUMBERS // sample.x.size), 1)
