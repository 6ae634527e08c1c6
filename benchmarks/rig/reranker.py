"""A real cross-encoder behind a Cohere-style /v1/rerank. It needs PyTorch and Transformers, which
the gateway does not, so it runs under whichever Python has them.
"""

import argparse
import contextlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


def reranker(python: str) -> contextlib.AbstractContextManager[Any]:
    from benchmarks.rig.processes import server

    return server([python, "-m", "benchmarks.rig.reranker"], "/health")


def _serve(port: int) -> None:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()

    def score(query: str, document: str) -> float:
        # One at a time: on a CPU, padding a batch to its longest member costs more than it saves.
        with torch.inference_mode():
            pair = tokenizer(query, document, truncation=True, max_length=512, return_tensors="pt")
            return float(model(**pair).logits.sigmoid())

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self._answer({})

        def do_POST(self) -> None:
            asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
            scores = [score(asked["query"], document) for document in asked["documents"]]
            best = sorted(range(len(scores)), key=lambda at: -scores[at])[: asked.get("top_n")]
            self._answer({"results": [{"index": at, "relevance_score": scores[at]} for at in best]})

        def _answer(self, document: object) -> None:
            body = json.dumps(document).encode()
            self.send_response(200)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    _serve(parser.parse_args().port)
