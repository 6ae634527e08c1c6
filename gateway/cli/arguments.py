"""Kinds of argument that several commands take."""

import argparse

from gateway.store.base import History
from gateway.units import parse_duration


def duration_argument(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def of_team(team: str | None) -> str:
    return f" of team {team!r}" if team else ""


def where_nothing_was(history: History, team: str | None) -> str:
    settings = "GATEWAY_DATA_DIR, GATEWAY_REDIS_URL and GATEWAY_REDIS_PREFIX"
    return (
        f"Looked for requests{of_team(team)} in {history}. Are {settings} as the server has them?"
    )
