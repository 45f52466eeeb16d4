"""Find the truth when most of the data is junk: list-decodable means and robust mixtures, in JAX.

`COMPILER_OPTIONS` are the options that jaxld gives XLA outside a trace. They shorten the first call of a caller's own
`jax.jit(function, compiler_options=jaxld.COMPILER_OPTIONS)` too.
"""

from jaxld._core.result import Status
from jaxld._core.stage import COMPILER_OPTIONS
from jaxld.decode import Candidates, Certificate, Tree, certify, list_decode
from jaxld.mean import RobustMean, robust_mean
from jaxld.mixture import Mixture, SphericalMixture, learn_mixture

__all__ = [
    "COMPILER_OPTIONS",
    "Candidates",
    "Certificate",
    "Mixture",
    "RobustMean",
    "SphericalMixture",
    "Status",
    "Tree",
    "certify",
    "learn_mixture",
    "list_decode",
    "robust_mean",
]
