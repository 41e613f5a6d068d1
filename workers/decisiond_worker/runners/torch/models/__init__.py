"""For each architecture: its configuration, its packed forward pass, and its reference forward pass."""
