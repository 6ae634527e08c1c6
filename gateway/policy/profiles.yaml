# What each kind of backend does, as of December 2026. The keys are described in profiles.py, and a
# policy can override any of them on a backend or a model.
#
# `families` apply by model name, top to bottom, so a later one refines an earlier one. Where a
# fact is unconfirmed, the value here is the one that cannot cause a 400. docs/backends.md names the
# sources.

openai: &openai
  hosts: api.openai.com
  priced_as: openai
  pass_headers: &codex
    - session-id
    - session_id
    - thread-id
    - originator
    - x-client-request-id
    - x-codex-*
    - x-openai-subagent
    - x-openai-internal-codex-*
  return_headers: &openai-returns
    [x-codex-*, openai-model, x-reasoning-included, x-models-etag, apim-request-id]
  apis: [chat, responses, completions, embeddings, moderations]
  limit_fields: max_completion_tokens
  reports_incomplete: true
  zero_limit: nothing
  stream_logprobs: true
  strict_fields: true
  inline_thinking: false
  late_system: true
  cache_min_tokens: 1024
  cache_lifetime: 5m
  cache_key_field: prompt_cache_key
  max_tools: 128
  max_stops: 4
  websocket: true
  rejects_while_reasoning:
    [temperature, top_p, presence_penalty, frequency_penalty, logprobs, top_logprobs, logit_bias]
  families:
    - {names: [gpt-4o*, gpt-4.1*], tools: true, vision: true, context_tokens: 128000}
    - {names: [gpt-3.5*, gpt-4*, chatgpt-4o*], reasoning: false}
    - {names: gpt-4o*, max_output_tokens: 16384}
    - {names: gpt-4.1*, context_tokens: 1047576, max_output_tokens: 32768}
    - {names: [o1*, o3*, o4*], reasoning: true, parallel_tools: false}
    - {names: [o1, o1-2*, o1-pro*, o3*, o4*], context_tokens: 200000, max_output_tokens: 100000}
    - {names: [gpt-5*, gpt-6*], reasoning: true, tools: true, vision: true}
    - {names: [gpt-5*, gpt-6*], context_tokens: 400000, max_output_tokens: 128000}
    - {names: [gpt-5*, gpt-6*], max_input_tokens: 272000, verbosity: true}
    - {names: ["gpt-5.[4-9]*", gpt-6*], context_tokens: 1050000, max_input_tokens: 922000}
    - {names: [gpt-5.4-mini*, gpt-5.4-nano*], context_tokens: 400000, max_input_tokens: 272000}
    - {names: [gpt-4o*, gpt-4.1*, o3*, o4*, gpt-5*, gpt-6*], fast_tier: priority}
    - {names: ["*-pro*", gpt-5*-nano*, gpt-5*-chat*, o3-mini*], fast_tier: false}
    - {names: [gpt-4.1, gpt-4.1-2*, gpt-5*], longer_cache: 24h, cache_lifetime: 24h}
    - {names: [gpt-5-mini*, gpt-5-nano*], longer_cache: false, cache_lifetime: 5m}
    - {names: [gpt-5.6*, gpt-6*], longer_cache: 12h}
    - {names: [gpt-5*-codex*, gpt-5*-chat*], verbosity: false}
    - {names: [gpt-5*-codex*, "*-pro", "*-pro-2*"], apis: responses}
    - {names: [gpt-5, gpt-5-2*, gpt-5-mini*, gpt-5-nano*], efforts: [minimal, low, medium, high]}
    - {names: gpt-5.1*, efforts: [none, low, medium, high]}
    - {names: gpt-6*, efforts: [low, medium, high, xhigh]}
    - names: ["gpt-5.[2456]*", gpt-6-sol*, gpt-6-luna*, gpt-6.1-terra*]
      efforts: [none, low, medium, high, xhigh]
    - {names: "gpt-5.[124]*", default_effort: none}
    - {names: gpt-5*-codex*, efforts: [low, medium, high], default_effort: medium}
    - {names: ["gpt-5.[4-9]*", gpt-6*], tools_need_effort_none: true}
    - {names: gpt-6.1-terra*, chat_tools: false}
    - {names: [gpt-5.6*, gpt-6*], rejects: [n], cache_markers: openai, cache_lifetime: 30m}
    - {names: [gpt-6-luna*, gpt-6.3-astra*], rejects: [n, stop]}
    - {names: gpt-5*-pro*, efforts: [medium, high, xhigh], default_effort: high}
    - {names: gpt-5-pro*, efforts: high, max_output_tokens: 272000}
    - {names: gpt-5*-chat*, reasoning: false, context_tokens: 128000, max_output_tokens: 16384}

azure:
  <<: *openai
  hosts: ["*.openai.azure.com", "*.cognitiveservices.azure.com", "*.services.ai.azure.com"]
  priced_as: azure
  base_path: /openai/v1
  auth_header: api-key
  websocket: false
  apis: [chat, responses, completions, embeddings]
  timings: {prefill: usage.latency_checkpoint.engine_ttft_ms}

anthropic:
  hosts: api.anthropic.com
  priced_as: anthropic
  always_versioned: true # its SDKs take a base URL without /v1, and people copy it from them
  auth_header: x-api-key
  apis: messages
  strict_fields: true
  default_effort: false
  thinking_off: omit
  effort_without_thinking: true
  inline_thinking: false
  cache_markers: anthropic
  cache_min_tokens: 1024
  cache_lifetime: 5m
  warms_with_no_output: true
  reads_billing_line: true
  longer_cache: 1h
  fast_tier_beta: fast-mode-2026-02-01
  rejects_while_reasoning: [temperature, top_p, top_k]
  families:
    - {names: claude-*, tools: true, vision: true, context_tokens: 1000000}
    - names: [claude-3*, claude-haiku-4*, "claude-sonnet-4-[0-5]*", "claude-opus-4-[0-5]*"]
      context_tokens: 200000
    - {names: claude-*-4-5*, max_output_tokens: 64000}
    - names:
        ["claude-*-4-[678]*", claude-opus-5*, claude-sonnet-5*, claude-haiku-5*, claude-fable-5*,
         claude-mythos-5*]
      max_output_tokens: 128000
    - names: [claude-haiku-4*, claude-sonnet-4*, claude-opus-4*]
      reasoning: true
      default_effort: none
      efforts: none # these take a thinking budget, and `effort` is an error
    - {names: claude-opus-4-5*, efforts: [none, low, medium, high]}
    - names: [claude-sonnet-4-6*, "claude-opus-4-[678]*"]
      thinking_style: adaptive
      efforts: [none, low, medium, high, max]
    - names: "claude-opus-4-[78]*"
      efforts: [none, low, medium, high, xhigh, max]
      rejects: [temperature, top_p, top_k]
    - names: [claude-opus-5*, claude-sonnet-5*, claude-haiku-5*, claude-fable-5*, claude-mythos-5*]
      reasoning: true
      thinking_style: adaptive
      rejects: [temperature, top_p, top_k]
      default_effort: high
      efforts: [low, medium, high, xhigh, max]
    - {names: [claude-opus-5-5*, claude-haiku-5-5*], default_effort: medium}
    - {names: [claude-opus-4-8*, claude-opus-5*, claude-fable-5-2*, claude-mythos-5-2*], fast_tier: fast}
    - names: [claude-sonnet-5, claude-opus-5, claude-haiku-5-5*]
      thinking_off: disabled
      efforts: [none, low, medium, high, xhigh, max]
    - names: claude-sonnet-5-5*
      thinking_off: between_tools
      efforts: [none, low, medium, high, xhigh, max]
    - names: ["claude-*-5-[5-9]*", "claude-fable-5-[1-4]*", "claude-mythos-5-[1-4]*"]
      binds_thinking: true
    - names: [claude-opus-4-8*, claude-opus-5*, "claude-*-5-[5-9]*", claude-fable-5*, claude-mythos-5*]
      late_system: true
    - names:
        ["claude-opus-5-[5-9]*", "claude-sonnet-5-[5-9]*", "claude-fable-5-[1-9]*",
         "claude-mythos-5-[1-9]*"]
      forced_tools: false
    - {names: [claude-opus-5*, claude-fable-5*, "claude-*-5-5*"], cache_min_tokens: 512}
    - {names: claude-opus-4-7*, cache_min_tokens: 2048}
    - {names: [claude-haiku-4-5*, "claude-opus-4-[56]*"], cache_min_tokens: 4096}

gemini:
  hosts: generativelanguage.googleapis.com
  priced_as: google
  base_path: /v1beta/openai
  apis: [chat, embeddings]
  limit_fields: &either [max_tokens, max_completion_tokens]
  strict_fields: true
  rejects:
    [prompt_cache_key, prompt_cache_options, prompt_cache_retention, safety_identifier, store,
     metadata, verbosity, logit_bias]
  tool_calls_end_with_stop: true
  usage_omits_reasoning: true
  inline_thinking: false
  parallel_tools: false
  cache_min_tokens: 4096
  max_stops: 5
  fast_tier: priority
  families:
    - {names: "*gemini-2.5*", cache_min_tokens: 2048}
    - names: ["*gemini-2.5*", "*gemini-[3-9]*", "*gemini-flash*latest", "*gemini-pro-latest"]
      reasoning: true
      tools: true
      vision: true
      max_output_tokens: 65536
    - {names: ["*gemini-[3-9]*", "*gemini-*latest"], signs_calls: true}
    - {names: "*gemini-3-flash*", efforts: [minimal, low, medium, high]}
    - {names: "*gemini-2.5-flash*", efforts: [none, low, medium, high]}
    - {names: "*flash-lite*", default_effort: false}

# On vLLM, SGLang, Ollama and OpenRouter, naming any effort but `none` can switch thinking on.
# Their default is left unknown, so the gateway adds an effort only where the policy gives one.

vllm:
  stores_responses: false # unless it is started with a store
  owned_by: vllm
  self_hosted: true
  zero_limit: nothing
  stream_logprobs: true
  apis: &self-hosted [chat, responses, messages, completions, embeddings]
  limit_fields: [max_completion_tokens, max_tokens]
  efforts: &switchable [none, low, medium, high]
  default_effort: false
  cache_key_field: cache_salt
  reasoning_fields: [reasoning, reasoning_content]
  timings:
    queue: metrics.queue_time_ms
    prefill: metrics.time_to_first_token_ms
    decode: metrics.generation_time_ms
  families: &open-models
    - &gpt-oss
      {names: "*gpt-oss*", reasoning: true, efforts: [low, medium, high], default_effort: medium}
    - &reasoners
      {names: &always-reasoning ["*deepseek-r1*", "*qwq*", "*-thinking*"], reasoning: true}

sglang:
  stores_responses: false
  owned_by: sglang
  self_hosted: true
  serves_any_name: true
  limit_fields: *either
  zero_limit: unlimited # on Chat; its other APIs refuse 0
  stream_logprobs: true
  cache_key_field: cache_salt
  apis: *self-hosted
  efforts: *switchable
  default_effort: false
  reasoning_fields: reasoning_content
  families: *open-models

llamacpp:
  stores_responses: false
  owned_by: llamacpp
  self_hosted: true
  prefill_blocks: true
  prefill_slice: 118 # with the template's ending, just under two of its CPU tiles of 64 tokens
  serves_any_name: true
  limit_fields: *either
  zero_limit: nothing
  stream_logprobs: true
  apis: *self-hosted
  efforts: *switchable
  closes_after_stream: true
  continues_answers: true
  late_system: null # it depends on the chat template, so the server is asked
  reasoning_fields: reasoning_content
  cached_tokens_field: timings.cache_n
  timings: {prefill: timings.prompt_ms, decode: timings.predicted_ms}
  families: *open-models

ollama:
  stores_responses: false
  self_hosted: true
  prefill_blocks: true
  prefill_slice: 72
  cache_per_slot: true
  zero_limit: unlimited
  cached_zero_is_unknown: true
  stream_logprobs: true
  template_switch: false
  parallel_tools: false
  apis: *self-hosted
  limit_fields: max_tokens
  ignores_max_completion_tokens: true
  efforts: *switchable
  default_effort: false
  reasoning_fields: reasoning
  counts_tokens: false
  continues_answers: true
  ignores_developer_role: true # most of its chat templates have no place for one
  lacks:
    - chat.n!=1
    - chat.functions
    - chat.modalities=audio
    - chat.web_search_options
    - responses.previous_response_id
    - responses.conversation
    - responses.prompt
    - responses.input.content.file_id
    - responses.tools.type=file_search
    - responses.tools.type=code_interpreter
    - responses.tools.type=mcp
    - messages.output_config.format
    - messages.output_format
    - messages.messages.content.type=document
    - messages.messages.content.type=search_result
    - messages.mcp_servers
    - messages.thread.type=continue
    - completions.n!=1
    - completions.echo
  # Frameworks send some of these by themselves, and work on Ollama as long as the model obliges.
  ignores:
    - chat.tool_choice!=auto
    - chat.logit_bias!={}
    - chat.keep_alive
    - chat.top_k
    - responses.tool_choice!=auto
    - responses.text.format.type=json_object
    - responses.include=message.output_text.logprobs
    - responses.background
    - messages.tool_choice!=auto
    - messages.messages.content.content.type=document
    - completions.logprobs
    - completions.logit_bias!={}
  families:
    - *gpt-oss
    - *reasoners
    # These run at ollama.com, which meters them.
    - {names: ["*:cloud", "*-cloud"], self_hosted: false, prefill_blocks: false, cache_per_slot: false}

deepseek:
  stores_responses: false
  template_switch: false
  hosts: api.deepseek.com
  priced_as: deepseek
  apis: [chat, responses, messages]
  messages_prefix: /anthropic
  inline_thinking: false
  parallel_tools: false
  limit_fields: max_tokens
  ignores_max_completion_tokens: true
  efforts: [none, low, high, max] # `medium` is accepted, and means `high`
  default_effort: high
  thinking_off: disabled
  reasoning_fields: reasoning_content
  cached_tokens_field: usage.prompt_cache_hit_tokens
  families:
    - {names: [deepseek-reasoner*, deepseek-flash*, "deepseek-v[4-9]*"], reasoning: true, tools: true}

openrouter:
  stores_responses: false
  hosts: openrouter.ai
  priced_as: openrouter
  base_path: /api/v1
  apis: *self-hosted
  limit_fields: max_tokens
  effort_field: reasoning.effort
  default_effort: false
  stream_usage: false # it always reports usage
  reasoning_fields: [reasoning, reasoning_details]
  families:
    - {names: *always-reasoning, reasoning: true}
    - names: ["openai/o[1-9]*", "*gpt-oss*", google/gemini-2.5-pro*, "google/gemini-[3-9]*-pro*"]
      reasoning: true
      default_effort: medium
    - {names: anthropic/*, cache_markers: anthropic, cache_min_tokens: 1024, cache_lifetime: 5m}
    - {names: anthropic/*, reads_billing_line: true, longer_cache: 1h}

generic: # often another proxy, in front of OpenAI
  pass_headers: *codex
  return_headers: *openai-returns
