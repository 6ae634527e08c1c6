"""What outlives a request, kept off the request path."""
