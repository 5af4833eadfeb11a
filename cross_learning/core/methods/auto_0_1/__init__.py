"""`epsilon: auto` as release 0.1.0 had it. Its stored runs come here, and tables with a loss of the user's own."""
