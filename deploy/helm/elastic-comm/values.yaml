# Build it from deploy/docker/controller.Dockerfile.
image:
  repository: elastic-comm-controller
  tag: ""  # The chart's appVersion if empty.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One leads, and the others stand by.
replicas: 2

# Any setting of docs/reference/settings.md, such as {heartbeat_timeout: 5, retention: 3600}.
settings: {}

token:
  # A Secret with the key `token`. If empty, the chart makes one and keeps it across upgrades.
  existingSecret: ""

tls:
  enabled: true
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it. If empty, the chart makes
  # an authority and a certificate for ten years, and keeps them across upgrades.
  existingSecret: ""
  # Also demand of each client a certificate that ca.crt signed. It needs existingSecret.
  mutual: false

etcd:
  # An existing cluster. With no endpoints, the chart runs the bundled one.
  endpoints: []
  # For an existing cluster: a Secret with ca.crt, and with tls.crt and tls.key if clientCertificate.
  tlsSecret: ""
  clientCertificate: true
  # For an existing cluster: a user, and a Secret with the key `password`.
  user: ""
  passwordSecret: ""
  bundled:
    image: registry.k8s.io/etcd:3.5.21-0
    members: 3  # Fixed once installed.
    storage: 4Gi
    storageClassName: ""
    resources:
      requests: {cpu: 250m, memory: 256Mi}
      limits: {memory: 2Gi}

networkPolicy:
  enabled: true
  # Who may reach the controller.
  clients:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {elastic-comm/client: "true"}
  # Who may reach the metrics, which take no token.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  # PodMonitors and a PrometheusRule, where the cluster has the Prometheus Operator.
  prometheus: true
  # The labels by which your Prometheus selects them.
  labels: {}
  # A ConfigMap that Grafana's sidecar finds by these labels.
  dashboard: true
  dashboardLabels: {grafana_dashboard: "1"}

# No CPU limit: a throttled controller is late for its lease and its pings.
resources:
  requests: {cpu: "1", memory: 256Mi}
  limits: {memory: 2Gi}

clusterDomain: cluster.local
priorityClassName: ""
nodeSelector: {}
tolerations: []
