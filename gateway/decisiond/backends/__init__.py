"""What answers questions: one interface, and the pool of local workers behind it."""
