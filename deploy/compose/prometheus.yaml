global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: latency-gateway
    authorization: {credentials_file: /run/secrets/admin-key}
    dns_sd_configs: # every replica of the service
      - {names: [gateway], type: A, port: 8000}
