"""The error that ends a command."""


class CommandError(Exception):
    """Its message is shown as it is, without a traceback."""
