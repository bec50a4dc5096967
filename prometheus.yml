# Scrapes a program that runs under obsrt on this machine:
#   prometheus --config.file=prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - deploy/rules.yml

scrape_configs:
  - job_name: obsrt
    static_configs:
      - targets: ["127.0.0.1:9494"]
