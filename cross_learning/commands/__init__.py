"""One file per group of commands, and the option handling that they share."""
