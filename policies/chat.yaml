# yaml-language-server: $schema=policy.schema.json
#
# A customer-facing chat. Someone is watching the screen, so answers start soon and stay short.
version: 1

backends:
  openai:
    kind: openai
    url: https://api.openai.com/v1
    api_key: ${OPENAI_API_KEY}

models: # the names that clients ask for
  big: {backend: openai, name: gpt-6-sol}
  small: {backend: openai, name: gpt-6-luna}

teams:
  support:
    keys: ["${SUPPORT_KEY}"] # or sha256:HEX, to keep the key itself out of the environment
  marketing:
    keys: ["${MARKETING_KEY}"]
admin_keys: ["${ADMIN_KEY}"] # reads every team's report

defaults:
  max_tokens: 2048
  max_structured_tokens: 4096 # in its place, where the answer is JSON or may be a tool call
  prefix: true # a stable tool order

rules: # the first match wins
  - name: support-chat
    match: {team: support, model: big}
    max_tokens: 400
    brevity: true # so that answers end by themselves, before the cap
    max_effort: low
    route: {simple: small}
    prefix: {move_volatile: true} # the clock in the system prompt no longer spoils the cache
    moderation: {backend: openai, timeout: 2s, on_error: block}

  - name: marketing-trial
    match: {team: marketing}
    mode: observe # see what would change before it does; the defaults stay in force
    max_tokens: 600
    route: {simple: small}
