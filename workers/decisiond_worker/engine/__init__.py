"""Scheduling for every runner: fairness, admission, the prefix cache and token accounting. No I/O."""
