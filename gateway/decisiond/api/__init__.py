"""HTTP: one module per wire dialect, and what they share."""
