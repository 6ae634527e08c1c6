"""The steps of the request path. `gateway.pipeline` puts them in order."""
