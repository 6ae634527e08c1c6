version: 1
backends:
  main: {kind: generic, url: "http://backend.test/v1"}
models:
  big: {backend: main, name: big-upstream}
  small: {backend: main, name: small-upstream}
teams:
  harmed:
    keys: [key-harmed]
    webhook: {url: "http://hooks.test/hook", format: slack}
    report: {schedule: "0 12 * * *"}
  fine: {keys: [key-fine]}
  templated: {keys: [key-a]}
admin_keys: [key-admin]
defaults:
  max_tokens: 400
rules:
  - name: templated
    match: {team: templated}
    prefix: {move_volatile: true}
  - name: tried
    route: {simple: small, always: [parcel]}
    capture: {share: 100%}
    trial: {share: 50%, max_loss: 30%, compare: {share: 100%, judge: "http://judge.test/judge"}}
