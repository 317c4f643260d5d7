# The least that Prometheus needs. The alerts find servers by this job's name.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: manyrail
    static_configs:
      - targets: ["127.0.0.1:8000"]
