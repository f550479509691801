# Scrapes a controller and all of its workers. Put the controller's metrics address
# (`--metrics-port 7451`) in both places.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - monitoring/alerts.yml

scrape_configs:
  - job_name: elastic-comm-controller
    static_configs:
      - targets: ["127.0.0.1:7451"]

  # Workers come and go, and each picks a free port, so the controller lists them.
  - job_name: elastic-comm-workers
    http_sd_configs:
      - url: http://127.0.0.1:7451/targets
        refresh_interval: 5s
