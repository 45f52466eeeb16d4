"""The multifilter trees of a sample: NaiveClustering, and then List-Decode-Gaussian from each of its subsets."""

from jaxtyping import Array, Float
from tqdm import tqdm

from jaxld._core.stage import bucket
from jaxld.decode.naive import naive_clustering
from jaxld.decode.tree import Tree
from jaxld.decode.worklist import Forest, Limits, Problem, run_in_jax, run_in_python

MOST_LEAVES = 1024  # for one guess of sigma, and twice as many for several
BATCH = 4  # nodes that are stepped together
BATCH_WORK = 2**21  # multiplications by one direction or polynomial; a CPU pays for idle places in a batch too


def grow_forest(
    problem: Problem,
    guesses: Float[Array, " guesses"],
    alpha: float,
    degree: int,
    *,
    traceable: bool,
    progress: bool = False,
) -> tuple[Forest, Tree | None]:
    """For each of the `guesses` that bounds the inliers' spread, one leaf confines their mean.

    A `traceable` run keeps no record of the tree.
    """
    (rows, dim), trees = problem.x.shape, min(len(guesses), 2)
    capacity = trees * min(bucket(4 / alpha + 16), MOST_LEAVES)
    limits = Limits(degree, capacity, batch=min(max(BATCH_WORK // (rows * dim**degree), trees), BATCH))
    density_batch = min(rows, max(8192, bucket(160 / alpha, 4)))  # the density test then knows a weight to 8%
    roots, count = naive_clustering(problem, guesses, capacity, density_batch)
    if traceable:
        return run_in_jax(problem, roots, count, limits), None
    with tqdm(desc="multifilter", unit=" subsets", disable=not progress) as bar:
        forest, records = run_in_python(problem, roots, count, limits, bar.update)
    return forest, Tree.of(records)
