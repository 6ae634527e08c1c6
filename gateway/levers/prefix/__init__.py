"""Prefix: keep the start of the prompt the same, so that the backend's cache hits."""
