{{- $name := include "name" . }}
{{- if not .Values.token.existingSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-token
  labels: {{- include "labels" . | nindent 4 }}
data:
  {{- $kept := lookup "v1" "Secret" .Release.Namespace (printf "%s-token" $name) }}
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $kept }}
{{- end }}

{{- if and .Values.tls.mutual (not (and .Values.tls.enabled .Values.tls.existingSecret)) }}
{{- fail "tls.mutual needs tls.enabled and tls.existingSecret, from an authority that can also sign your workers' certificates" }}
{{- end }}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $host := include "host" . }}
{{- $hosts := list $name (trimSuffix ".svc" $host) $host (printf "%s.%s" $host .Values.clusterDomain) }}
---
{{ include "certificate" (list . (printf "%s-tls" $name) $hosts) }}
{{- end }}

{{- if not .Values.etcd.endpoints }}
---
# It has an authority of its own, so that no worker's certificate opens etcd.
{{ include "certificate" (list . (printf "%s-etcd" $name) (append (include "etcd.hosts" . | splitList " ") "localhost")) }}
{{- end }}
