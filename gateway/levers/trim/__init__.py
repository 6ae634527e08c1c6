"""Trim: shorten a long prompt, which shortens prefill."""
