"""Nodes, ranks and how they meet."""

from trainguard.model.layout import Layout
from trainguard.model.topology import Node, Rendezvous, Topology

__all__ = ["Layout", "Node", "Rendezvous", "Topology"]
