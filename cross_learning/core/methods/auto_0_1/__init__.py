"""`epsilon: auto` as release 0.1.0 had it. Only its stored models and configs come here, by way of migrate.py."""
