"""List decoding: the tree of subsets, and the certified list."""

from jaxld.decode.candidates import Candidates
from jaxld.decode.estimate import list_decode
from jaxld.decode.forest import tree_hints
from jaxld.decode.tree import Tree

__all__ = ["Candidates", "Tree", "list_decode", "tree_hints"]
