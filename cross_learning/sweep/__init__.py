"""Sweeps: their plan, their stored results, the selection, and the report."""
