"""A queue in front of supervised worker processes that hold one model."""
