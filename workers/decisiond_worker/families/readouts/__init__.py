"""Readouts: the ways in which families convert model outputs to option scores."""
