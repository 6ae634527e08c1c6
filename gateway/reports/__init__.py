"""Percentiles and advice from stored records."""
