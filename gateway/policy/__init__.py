"""From a YAML file to an immutable, compiled policy."""
