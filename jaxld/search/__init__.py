"""The search: a Gaussian mixture with junk, fitted in five steps without being told the count (docs/mixtures.md).

1. `prepare`: spread ties, fill gaps and choose the columns' units.
2. `spheres`: cover the rows with many small spheres, by hard EM.
3. `pieces`: join light spheres into pieces.
4. `gaussians`: soft EM on the pieces, with full covariances.
5. `merging`: join pieces whose union is log-concave, and run step 4 again.

Nothing here is proved, and nothing needs to be. The search proposes means, and the radii hold for any list.
"""

from jaxld.search.averages import Averages
from jaxld.search.components import Components
from jaxld.search.found import Found
from jaxld.search.merging import HEAVY, SLACK
from jaxld.search.pipeline import MOST_COMPONENTS, batch_size, search
from jaxld.search.spheres import FEWEST_ROWS

__all__ = [
    "FEWEST_ROWS",
    "HEAVY",
    "MOST_COMPONENTS",
    "SLACK",
    "Averages",
    "Components",
    "Found",
    "batch_size",
    "search",
]
