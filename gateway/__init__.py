"""Latency Gateway: an OpenAI-compatible proxy that enforces latency policy."""

from gateway import native

__version__ = "0.1.0"

native.use_if_built()
