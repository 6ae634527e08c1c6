"""Requests that are answered later, on any backend."""
