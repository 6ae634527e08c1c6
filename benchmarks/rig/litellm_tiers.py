"""Runs in LiteLLM's environment: reads a JSON list of prompts, and writes each tier and score."""

import json
import sys

from litellm.router_strategy.complexity_router.complexity_router import ComplexityRouter

if __name__ == "__main__":
    router = ComplexityRouter("auto", None, default_model="big", derive_savings_baseline=False)
    verdicts = [router.classify(prompt) for prompt in json.load(sys.stdin)]
    print(json.dumps([[tier.value, score] for tier, score, _ in verdicts]))
