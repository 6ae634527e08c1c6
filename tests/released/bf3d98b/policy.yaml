version: 1
backends:
  main: {kind: generic, url: "http://backend.test/v1"}
  claude: {kind: anthropic, url: "http://claude.test"}
models:
  big: {backend: main, name: big-upstream}
  small: {backend: main, name: small-upstream}
  thinker: {backend: claude, name: claude-opus-5-5}
default_backend: main
teams:
  support: {keys: [key-a]}
  routed: {keys: [key-routed]}
  limited: {keys: [key-limited], limits: {requests_per_minute: 1}}
admin_keys: [key-admin]
sources:
  search: {kind: http, url: "http://search.test/search"}
rules:
  - name: handbook
    match: {team: support, model: thinker}
    retrieval: {source: search, top_k: 2}
  - name: chat
    match: {team: support}
    max_tokens: 400
    cache: {ttl: 1h}
    prefix: {move_volatile: true}
  - name: routed
    match: {team: routed}
    route: {simple: small, router: router.json, shadow: {share: 100%}}
