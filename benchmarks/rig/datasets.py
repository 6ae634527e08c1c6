"""Reading the public data sets. docs/benchmarks.md says where each comes from."""

import gzip
import json
from pathlib import Path
from typing import Any

RETRIEVAL_SETS = {"XQuAD": "xquad_en", "Product docs": "product_docs"}


def rows(path: Path) -> list[dict[str, Any]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]
