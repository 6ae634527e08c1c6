# yaml-language-server: $schema=policy.schema.json
#
# Questions answered from documents. The search runs beside moderation, not after it.
version: 1

backends:
  vllm:
    kind: vllm
    url: [http://vllm-0:8000, http://vllm-1:8000]
  openai:
    kind: openai
    url: https://api.openai.com/v1
    api_key: ${OPENAI_API_KEY}

models:
  answerer: {backend: vllm, name: Qwen/Qwen3-32B, reasoning: true, context_tokens: 32768}

teams:
  helpdesk:
    keys: ["${HELPDESK_KEY}"]

sources:
  # Takes {"query", "top_k", "team"}, and answers {"results": [{"id", "text", "score"}]}.
  search: {kind: http, url: "http://search:9200/search"}

rules:
  - name: helpdesk
    match: {team: helpdesk}
    max_tokens: 500
    max_structured_tokens: 2000 # in its place, where the answer is JSON or may be a tool call
    max_effort: none # the answer is in the passages
    prefix: {move_volatile: true}
    moderation: {backend: openai, timeout: 1s, on_error: allow}
    retrieval:
      source: search
      candidates: 20
      top_k: 4 # every passage is uncached input, so each one delays the first token
      timeout: 300ms # after this the model answers without passages
