"""Renders, escapes, tokenizes and truncates prompts."""
