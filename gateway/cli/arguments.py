"""Kinds of argument that several commands take."""

import argparse

from gateway.units import parse_duration


def duration_argument(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
