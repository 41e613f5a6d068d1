"""Which model answers which request. No I/O."""
