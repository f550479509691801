# For compose.yml. ../prometheus.yml is the same for a controller on this host.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: elastic-comm-controller
    static_configs:
      - targets: ["controller:7451"]

  - job_name: elastic-comm-workers
    http_sd_configs:
      - url: http://controller:7451/targets
        refresh_interval: 5s
