"""What your own rewrites are written with."""

from enginesmith.compiler.graphs.builder import Builder, Decline
from enginesmith.compiler.rewrites.rule import Rewrite, rewrite

__all__ = ["Builder", "Decline", "Rewrite", "rewrite"]
