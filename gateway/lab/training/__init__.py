"""Fitting a router to outcomes. Only `fitting` needs the `train` extra."""
