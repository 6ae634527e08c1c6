"""Tools that measure or imitate backends. Nothing here is on the request path."""
