global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [rules.yaml]
scrape_configs:
  - job_name: decisiond
    authorization:
      credentials_file: /run/secrets/metrics_key
    static_configs:
      - targets: [decisiond:8080]
