"""The nodes and ranks of a job, and how they find each other."""

from trainguard.model.layout import Layout
from trainguard.model.topology import Node, Rendezvous, Topology

__all__ = ["Layout", "Node", "Rendezvous", "Topology"]
