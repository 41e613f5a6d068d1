"""Fills an `OutputSchema` with a chat model, by scoring allowed values and generating text."""
