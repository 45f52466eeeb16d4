"""What the generators of one corrupted distribution return."""

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float


class CorruptedSample(eqx.Module):
    """Shuffled float32 rows, of which ceil(`alpha` * rows) are inliers, drawn independently about `mean`."""

    x: Float[np.ndarray, "rows dim"]
    is_inlier: Bool[np.ndarray, " rows"]
    mean: Float[np.ndarray, " dim"]
    alpha: float


class AmbiguousSample(CorruptedSample):
    """A sample that each of `plausible_means` explains equally well. `mean` is one of them."""

    plausible_means: Float[np.ndarray, "dim dim"]
