"""List decoding: the tree of subsets, polishing, and the certified list."""

from jaxld.decode.candidates import Candidates
from jaxld.decode.estimate import list_decode
from jaxld.decode.tree import Tree

__all__ = ["Candidates", "Tree", "list_decode"]
