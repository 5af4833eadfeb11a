"""Built-in networks, pretrained backbones, and containers for one network per domain."""
