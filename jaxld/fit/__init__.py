"""The search: a mixture of cells beside a background, joined into groups (docs/mixtures.md).

Nothing here is proved, and nothing needs to be. The search proposes means, and the radii hold for any list.
"""

from jaxld.fit.averages import Averages
from jaxld.fit.batch import batch_size
from jaxld.fit.cells import FEWEST, HEAVY, REACH, SLACK, shrunk_axes
from jaxld.fit.gaussians import Gaussians
from jaxld.fit.search import Groups, search
from jaxld.fit.space import FLAT, RANK

__all__ = [
    "FEWEST",
    "FLAT",
    "HEAVY",
    "RANK",
    "REACH",
    "SLACK",
    "Averages",
    "Gaussians",
    "Groups",
    "batch_size",
    "search",
    "shrunk_axes",
]
