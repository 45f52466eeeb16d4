"""The record of a search: one entry for each step that the worklist took."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from jaxld.multifilter import Stage, Verdict


class Record(NamedTuple):
    """The fields of `Tree` for one node, in working units."""

    parent: int
    verdict: Any
    stage: Any
    mass: Any
    kept: Any
    sigma: Any
    radius: Any


class Tree(eqx.Module):
    """The tree of (T, alpha) subsets, parents before children. Lengths are in the data's units.

    Attributes:
        parent: the node that each was cut from; -1 for a root.
        verdict: a `Verdict`; YES marks a leaf.
        stage: the `Stage` that gave a verdict other than YES.
        mass: the share of the data's weight in the node.
        kept: the share of the inliers that the node has, if it is the one that holds them.
        sigma: the bound on the inliers' spread.
        radius: the node's certificate.
    """

    parent: Int[np.ndarray, " nodes"]
    verdict: Int[np.ndarray, " nodes"]
    stage: Int[np.ndarray, " nodes"]
    mass: Float[np.ndarray, " nodes"]
    kept: Float[np.ndarray, " nodes"]
    sigma: Float[np.ndarray, " nodes"]
    radius: Float[np.ndarray, " nodes"]

    @classmethod
    def of(cls, records: list[Record]) -> "Tree":
        parent, verdict, stage, mass, kept, sigma, radius = np.array(records, float).reshape(-1, 7).T
        labels = parent.astype(int), verdict.astype(int), stage.astype(int)
        return cls(*labels, mass, kept, sigma, radius).depth_first()

    def scaled(self, unit: float) -> "Tree":
        return dataclasses.replace(self, sigma=self.sigma * unit, radius=self.radius * unit)

    def __len__(self) -> int:
        return len(self.parent)

    def describe(self, node: int) -> str:
        """What happened at a node, such as 'split (quadratic)'."""
        verdict = Verdict(int(self.verdict[node]))
        return "leaf" if verdict == Verdict.YES else f"{verdict.name} ({Stage(int(self.stage[node])).name})".lower()

    def depth_first(self) -> "Tree":
        """With each node just before its descendants. Nodes that were stepped together are recorded side by side."""
        paths: list[tuple[int, ...]] = []
        for node, parent in enumerate(self.parent.tolist()):
            paths.append((*paths[parent], node) if parent >= 0 else (node,))
        order = np.array(sorted(range(len(self)), key=paths.__getitem__), int)
        renamed = dataclasses.replace(self, parent=np.append(np.argsort(order), -1)[self.parent])
        return jax.tree.map(lambda field: field[order], renamed)

    def __str__(self) -> str:
        depth, lines = {-1: -1}, []
        for node, parent in enumerate(self.parent.tolist()):
            depth[node] = depth[parent] + 1
            figures = f"{self.mass[node]:.1%} of the rows, sigma {self.sigma[node]:.3g}, radius {self.radius[node]:.3g}"
            lines.append(f"{'  ' * depth[node]}{self.describe(node)}: {figures}")
        return "\n".join(lines)
