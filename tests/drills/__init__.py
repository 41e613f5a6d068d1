"""Commands that put the product under faults, and stop by themselves."""
