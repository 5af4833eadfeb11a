"""Distances, multipliers and the parametric projection, in plain torch."""
