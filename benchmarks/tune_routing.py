"""How much of one mixed stream each router sends small at a loss of two points.

    python -m benchmarks.tune_routing DATA [--neighbours]

The stream is both files of measured outcomes, shuffled once, with no labels. A learner sees its
first 2,400 requests, as `gateway tune` does, and every router is measured on the rest, at the
threshold that loses exactly two points there. Then `gateway tune` itself replays the whole stream.
`--neighbours` needs `pip install onnxruntime 'tokenizers<1' huggingface_hub`, and a download.
"""

import argparse
import random
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.rig.results import Targets, print_table
from benchmarks.rig.teams import Served
from benchmarks.rig.tuned_world import TunedWorld, record_of
from benchmarks.routing import litellm_verdicts, read_rows
from gateway.lab.training import TierOutcome, trade_off, train
from gateway.lab.tune.planning import add_kinds
from gateway.levers.route import built_in, trained
from gateway.policy.compiled import Policy, Rule
from gateway.policy.router_file import TrainedRouter
from gateway.proxy.matching import facts_of
from gateway.proxy.planner import Planner
from gateway.records.record import Record
from gateway.records.timeline import Timeline
from gateway.reports.tuning import Tuning
from gateway.store.texts import Side, TrialPair, TrialPairStore
from gateway.wire.chat.request import ChatRequest

MAX_LOSS, LEARNED_FROM, RECORDED = 0.02, 2400, 500
FILES = ("outcomes_mixtral_vs_gpt4.jsonl.gz", "outcomes_gpt4omini_vs_o1mini.jsonl")
EMBEDDER, NEIGHBOURS = "Xenova/all-MiniLM-L6-v2", 100


def stream_in(data: Path) -> list[TierOutcome]:
    """The large model counts as 1 on every row, so that a loss is in points."""
    rows = [row for name in FILES for row in read_rows(data / "routing" / name)]
    random.Random(1).shuffle(rows)
    return [TierOutcome(row["prompt"], 1 + row["weak_ok"] - row["strong_ok"], 1) for row in rows]


def share_at_the_loss(outcomes: list[TierOutcome], scores: list[float]) -> float:
    """Among requests with one score, as many go small as the loss allows."""
    crossings = [
        a.small_share + (b.small_share - a.small_share) * (MAX_LOSS - a.loss) / (b.loss - a.loss)
        for a, b in pairwise(trade_off(outcomes, scores))
        if a.loss <= MAX_LOSS < b.loss
    ]
    return max(crossings, default=1)


def neighbour_scores(seen: list[TierOutcome], later: list[TierOutcome]) -> list[float]:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(EMBEDDER, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(128)
    model = onnxruntime.InferenceSession(hf_hub_download(EMBEDDER, "onnx/model.onnx"))

    def embedded(text: str) -> np.ndarray:
        ids = np.array([tokenizer.encode(text).ids])
        given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        vector = model.run(None, given)[0][0].mean(axis=0)
        return vector / np.linalg.norm(vector)

    known = np.array([embedded(outcome.prompt) for outcome in seen])
    gains = np.array([outcome.small - outcome.large for outcome in seen])
    nearest = (np.argsort(known @ embedded(each.prompt))[-NEIGHBOURS:] for each in later)
    return [float(gains[places].mean()) for places in nearest]


class Replay(TunedWorld):
    """The real rules and the real router decide. The small model is three times as fast."""

    def __init__(self, stream: list[TierOutcome], folder: Path) -> None:
        super().__init__(folder, 1)
        self.stream, self._planner, self._pairs = stream, Planner(), []

    def record(self, outcome: TierOutcome) -> Record:
        facts, record = facts_of(request_of(outcome), {}), record_of(self._served(False, 0), 200)
        record.template, record.step = facts.template, facts.step
        record.looks_simple = built_in.judge(outcome.prompt).score >= built_in.THRESHOLD
        return record

    def decide(self, policy: Policy, outcome: TierOutcome) -> tuple[Rule, bool]:
        request, model = request_of(outcome), policy.models["big"]
        rule = policy.rule_for("default", model, facts_of(request, {}))
        timeline = Timeline.unrecorded()
        plan = self._planner.plan(policy, "default", rule.levers, model, request, timeline)
        return rule, plan.is_routed

    def request(self, policy: Policy) -> None:
        outcome = self.stream[self.requests - 1]
        rule, is_small = self.decide(policy, outcome)
        score = round(outcome.small - outcome.large) * is_small
        on, control = self._served(is_small, -score), self._served(False, 0)
        run = self.observe(rule.name, len(outcome.prompt) // 4, on, control, score)
        if run and rule.levers.capture:
            asked = ("", time.time(), "default", rule.name, "chat", request_of(outcome).body)
            sides = Side("small", "", None), Side("big", "", None)
            self._pairs.append((TrialPair(*asked, run.id, *sides, score), 3600))

    def runs(self):
        TrialPairStore(self.data_dir).add_all(self._pairs)
        self._pairs = []
        return super().runs()

    def _served(self, is_small: bool, loss: float) -> Served:
        pace = self.chance.lognormvariate(0, 0.3) / (3 if is_small else 1)
        return Served(300 * pace, 0, 600 * pace, 50, 0, is_small, False, loss)


def request_of(outcome: TierOutcome) -> ChatRequest:
    return ChatRequest({"model": "big", "messages": [{"role": "user", "content": outcome.prompt}]})


def replay(stream: list[TierOutcome]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        world = Replay(stream[RECORDED:], Path(folder))
        world.is_verbose, file = True, world.file()
        tuning = Tuning("default", "total", MAX_LOSS, 50_000_000, "small", "", 1)
        records = list(map(world.record, stream[:RECORDED]))
        add_kinds(tuning, file.policy, records, file.policy.models["small"])
        world.search(tuning, len(world.stream))
        policy, later = world.file().policy, stream[len(stream) // 2 :]
        small = [world.decide(policy, outcome)[1] for outcome in later]
        lost = fmean((o.large - o.small) * sent for o, sent in zip(later, small, strict=True))
        print(
            f"After {world.requests:,} requests and {tuning.spent:,} tokens, what tune has proved"
            f" sends {fmean(small):.1%} of the stream's second half small, and loses {lost:.2%}."
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--neighbours", action="store_true")
    arguments = parser.parse_args()
    stream = stream_in(arguments.data)
    seen, later = stream[:LEARNED_FROM], stream[LEARNED_FROM:]
    router, prompts = TrainedRouter.of(train(seen, MAX_LOSS).file), [o.prompt for o in later]
    routers = {
        "At random": lambda: [0.0] * len(later),
        "Built in": lambda: [built_in.judge(prompt).score for prompt in prompts],
        "LiteLLM": lambda: [-score for _, score in litellm_verdicts(prompts)],
        "Learned": lambda: [trained.judge(prompt, router).score for prompt in prompts],
        "Best possible": lambda: [outcome.small for outcome in later],
    }
    if arguments.neighbours:
        routers["Nearest neighbours"] = lambda: neighbour_scores(seen, later)
    shares, table = {}, []
    for name, scores_of in routers.items():
        started, scores = time.process_time(), scores_of()
        us = f"{(time.process_time() - started) / len(later) * 1e6:,.0f}"
        shares[name] = share_at_the_loss(later, scores)
        table.append([name, f"{shares[name]:.1%}", "" if name == "LiteLLM" else us])
    print_table(["Router", "Sent small", "CPU for one, µs"], table)
    replay(stream)
    targets, better = Targets(), max(shares["Built in"], shares["LiteLLM"])
    targets.at_least("Learned, in times the better of the other two", shares["Learned"] / better, 2)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
