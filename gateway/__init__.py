"""Latency Gateway: an OpenAI-compatible proxy that enforces latency policy."""

__version__ = "0.1.0"
