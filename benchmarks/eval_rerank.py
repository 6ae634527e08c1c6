"""The worked example: what rerank costs and how many results it changes on the product docs.

    python -m benchmarks.eval_rerank DATA [--python PYTHON] [OPTIONS OF gateway eval]

The search and the cross-encoder are real. The answering model is a stand-in that replies at once,
so quality is judged by the passages alone.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.eval_routing import evaluate
from benchmarks.rig.processes import server
from benchmarks.rig.reranker import reranker


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--python", default=sys.executable, help="one with torch and transformers")
    parser.add_argument("--candidates", type=int, default=10)
    arguments, options = parser.parse_known_args()
    data = arguments.data / "retrieval"
    with (
        tempfile.TemporaryDirectory() as docs,
        reranker(python=arguments.python) as ranker,
        server([sys.executable, "-m", "benchmarks.rig.instant_backend"], "/health") as model,
    ):
        shutil.copy(data / "product_docs_corpus.jsonl", docs)
        retrieval = {
            "source": "docs",
            "candidates": arguments.candidates,
            "top_k": 4,
            "max_tokens": 20_000,
            "rerank": {"backend": "ranker", "model": "cross-encoder", "timeout": "30s"},
        }
        policy = {
            "backends": {"main": {"url": f"{model.url}/v1"}, "ranker": {"url": f"{ranker.url}/v1"}},
            "models": {"big": {"backend": "main"}},
            "sources": {"docs": {"kind": "folder", "path": docs}},
            "defaults": {"retrieval": retrieval},
        }
        return evaluate(policy, data / "product_docs_queries.jsonl", "--timing", "shared", *options)


if __name__ == "__main__":
    sys.exit(main())
