"""Sharing that sets itself: `epsilon: auto`."""

from cross_learning.core.methods.auto.method import Auto

__all__ = ["Auto"]
