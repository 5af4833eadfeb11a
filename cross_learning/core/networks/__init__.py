"""Built-in and pretrained networks, and the checks that any network goes through."""
