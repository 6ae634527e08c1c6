# Edits take effect within a second. Keys come from `.env`, beside compose.yaml.
version: 1
backends:
  main: {url: "${BACKEND_URL}", api_key: "${BACKEND_KEY}"}
teams:
  support:
    keys: ["${SUPPORT_KEY}"]
    limits: {requests_per_minute: 600, concurrent: 50}
admin_keys: ["${ADMIN_KEY}"]
defaults:
  prefix: true
