"""List decoding: the tree of subsets, and the certified list."""

from jaxld.decode.candidates import Candidates
from jaxld.decode.certification import Certificate, certify
from jaxld.decode.estimate import list_decode
from jaxld.decode.tree import Tree

__all__ = ["Candidates", "Certificate", "Tree", "certify", "list_decode"]
