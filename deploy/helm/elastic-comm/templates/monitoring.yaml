{{- $monitoring := .Values.monitoring }}
{{- if and $monitoring.prometheus (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1") }}
{{- $labels := merge (include "labels" . | fromYaml) $monitoring.labels | toJson }}
---
# The controllers, and the bundled etcd.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "name" . }}
  labels: {{ $labels }}
spec:
  selector:
    matchLabels: {{- include "labels" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "name" . }}-workers
  labels: {{ $labels }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {elastic-comm/client: "true"}
  podMetricsEndpoints:
    # A pod has a port for each of its workers.
    - interval: 15s
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_container_port_name]
          regex: metrics-\d+
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "name" . }}
  labels: {{ $labels }}
spec: {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}

{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "name" . }}-dashboard
  labels: {{ merge (include "labels" . | fromYaml) $monitoring.dashboardLabels | toJson }}
data:
  elastic-comm.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
