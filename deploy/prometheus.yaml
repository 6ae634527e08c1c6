global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: latency-gateway
    authorization:
      credentials_file: admin-key # beside this file; it holds one of the policy's admin_keys
    static_configs:
      - targets: ["127.0.0.1:8000"]
