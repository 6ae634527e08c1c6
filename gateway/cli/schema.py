"""`gateway schema`"""

import argparse
import json

from gateway.policy.schema import PolicySpec
from gateway.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace, settings: Settings) -> None:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | PolicySpec.model_json_schema(), indent=2))
