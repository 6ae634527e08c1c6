# yaml-language-server: $schema=policy.schema.json
#
# Agents send the same long prompt again and again, so nearly all the gain is in the cache.
# They are not routed: a change of model in a tool loop would throw that cache away.
version: 1

backends:
  anthropic:
    kind: anthropic # serves /v1/messages, and Chat Completions by translation
    url: https://api.anthropic.com
    api_key: ${ANTHROPIC_API_KEY}

models:
  coder: {name: claude-sonnet-5}
default_backend: false # refuse every other name

teams:
  platform:
    keys: ["${PLATFORM_KEY}"]

rules:
  - name: agents
    match: {team: platform}
    max_tokens: 4000
    max_structured_tokens: 16000 # generous: a tool call that is cut off is invalid JSON
    max_effort: medium
    prefix:
      move_volatile: true
      volatile: ['^Working directory:'] # also move these lines
      keep: ['^Release date:'] # and never these
    stream: require # a buffered call hides minutes of progress
