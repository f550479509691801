# A job of four workers, with all that watches it. Grafana is at http://localhost:3000.
#
#   export ELASTIC_COMM_TOKEN=$(openssl rand -hex 32)
#   docker compose -f deploy/monitoring/compose.yml up --build
name: elastic-comm

x-token: &token
  ELASTIC_COMM_TOKEN: ${ELASTIC_COMM_TOKEN:?set it to a long random string}

services:
  etcd:
    image: registry.k8s.io/etcd:3.5.21-0
    command:
      - etcd
      - --data-dir=/data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
    volumes: ["etcd:/data"]
    networks: [store]
    healthcheck:
      test: [CMD, etcdctl, endpoint, health]
      interval: 2s

  controller:
    build: {context: ../.., dockerfile: deploy/docker/controller.Dockerfile}
    command:
      - elastic-comm
      - controller
      - --listen=0.0.0.0:7450
      - --etcd=http://etcd:2379
      - --metrics-port=7451
    environment: *token
    ports: ["127.0.0.1:7450:7450"]
    networks: [default, store]
    depends_on:
      etcd: {condition: service_healthy}
    restart: unless-stopped

  worker:
    build:
      context: ../..
      dockerfile: deploy/docker/worker.Dockerfile
      args: {EXTRAS: ""}
    command: [python, /opt/elastic-comm/examples/train_numpy.py, --steps=1000000000]
    environment:
      <<: *token
      ELASTIC_COMM_CONTROLLER: controller:7450
      ELASTIC_COMM_CONNECT_TIMEOUT: "60"
      ELASTIC_COMM_JOB: example
      ELASTIC_COMM_SIZE: "4"
      ELASTIC_COMM_LEAVE_ON_SIGTERM: "1"
      OMP_NUM_THREADS: "1"
      PYTHONUNBUFFERED: "1"
    init: true
    deploy: {replicas: 4}
    depends_on: [controller]
    restart: on-failure

  prometheus:
    image: prom/prometheus:v2.53.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/elastic-comm.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]

networks:
  store: {internal: true}

volumes:
  etcd:
