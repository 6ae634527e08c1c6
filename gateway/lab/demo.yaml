# The policy behind `gateway demo`. Each team shows a different place for the time to go.
version: 1
backends:
  simulated: {kind: generic, url: "${SIMULATOR}/v1"}
  one-slot: {kind: generic, url: "${SIMULATOR}/v1", concurrency: 1, schedule: true}
models:
  big:
    reasoning: true
    efforts: [none, low, medium, high]
    tools: true
    late_system: true
    price: {input: 2, cached: 0.2, output: 10}
  small: {price: {input: 0.25, cached: 0.025, output: 2}}
  quick: {} # it answers as `careful` does, and `careless` answers otherwise
  careful: {}
  careless: {}
  local: {backend: one-slot}
default_backend: simulated
teams:
  simulated-support: {keys: demo-support}
  simulated-search: {keys: demo-search}
  simulated-untuned: {keys: demo-untuned}
  simulated-billing: {keys: demo-billing}
  simulated-faq: {keys: demo-faq}
  simulated-legal: {keys: demo-legal}
  simulated-documents: {keys: demo-documents}
admin_keys: demo-admin
sources:
  handbook: {kind: http, url: "${SIMULATOR}/search"}
defaults:
  max_tokens: 400
  max_effort: none
  route: {simple: small}
  prefix: {move_volatile: true}
rules:
  - name: search
    match: {team: simulated-search}
    moderation: {backend: simulated}
    retrieval: {source: handbook, top_k: 3, rerank: {backend: simulated, timeout: 1s}}
  - name: untuned
    match: {team: simulated-untuned}
    mode: observe
  - name: faq # a trial that passes
    match: {team: simulated-faq}
    route: {simple: quick, always: .}
    trial: &trial {levers: route, share: 50%, max_loss: 10%, compare: {share: 100%, judge: equal}}
  - name: legal # a trial that is stopped
    match: {team: simulated-legal}
    route: {simple: careless, always: .}
    trial: *trial
  - name: documents # short chats among long documents, on a server with one slot
    match: {team: simulated-documents}
    route: false
    prefix: false
