"""The timeline of one request, its record and its headers."""
