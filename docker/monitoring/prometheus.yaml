global:
  scrape_interval: 5s

scrape_configs:
  - job_name: mlserver-llm
    static_configs:
      - targets: [llm:8082]
