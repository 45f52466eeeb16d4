"""The polynomial multifilters of Section 3, as pure, jitted stages."""

from jaxld.multifilter.basic import ball_multifilter, basic_multifilter, linear_multifilter
from jaxld.multifilter.certificate import certificate
from jaxld.multifilter.harmonic import harmonic_multifilter
from jaxld.multifilter.multilinear import multilinear_multifilter
from jaxld.multifilter.quadratic import degree2_homogeneous
from jaxld.multifilter.spectral import Spectrum, spectral_check
from jaxld.multifilter.step import Leaf, Node, Outcome, main_subroutine
from jaxld.multifilter.subset import Cut, Stage, Subset, Verdict
from jaxld.multifilter.tails import Tails

__all__ = [
    "Cut",
    "Leaf",
    "Node",
    "Outcome",
    "Spectrum",
    "Stage",
    "Subset",
    "Tails",
    "Verdict",
    "ball_multifilter",
    "basic_multifilter",
    "certificate",
    "degree2_homogeneous",
    "harmonic_multifilter",
    "linear_multifilter",
    "main_subroutine",
    "multilinear_multifilter",
    "spectral_check",
]
