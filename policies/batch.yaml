# yaml-language-server: $schema=policy.schema.json
#
# Offline jobs. Nobody waits for the first token; what counts is the work done per hour.
version: 1

backends:
  local:
    kind: vllm
    url: ${VLLM_URL:-http://127.0.0.1:8001}

models:
  labeller:
    name: Qwen/Qwen3-8B
    reasoning: true
    default_effort: medium # it thinks unless told not to
    extra_body: {priority: 10} # others go first; vLLM needs --scheduling-policy priority

teams:
  nightly:
    keys: ["${NIGHTLY_KEY}"]
    priority: batch

rules:
  - name: nightly
    match: {team: nightly}
    max_tokens: 256 # one runaway answer holds a slot for as long as fifty normal ones
    max_structured_tokens: 1024 # JSON that is cut off cannot be parsed
    max_effort: none
    prefix: {move_volatile: true}
