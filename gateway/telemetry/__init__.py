"""Observers that add to a request's record, or tell other systems of it."""
