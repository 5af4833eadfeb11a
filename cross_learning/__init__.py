"""A network per domain, kept close to a central one."""
