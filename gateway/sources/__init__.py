"""Where retrieval searches."""
