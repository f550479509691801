{{/* A scalar as a quoted string. `quote` would turn 1000000 into 1e+06. */}}
{{- define "text" -}}
{{ ternary . (toJson .) (kindIs "string" .) | toJson }}
{{- end -}}

{{/* The name at the controller, which serves all namespaces. A namespace's own name has no dot. */}}
{{- define "job" -}}
{{ .Values.job | default (printf "%s.%s" .Release.Namespace .Release.Name) }}
{{- end -}}

{{/* Helm drops a null only where it meets a default, and so not under --reuse-values. */}}
{{- define "drop-nulls" -}}
{{- range $key, $value := . }}
{{- if kindIs "invalid" $value }}{{ $_ := unset $ $key }}
{{- else if and (kindIs "map" $value) (ne $key "env") }}{{ include "drop-nulls" $value }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes the context and a name in `env`. The manual's table has each setting in its first column. */}}
{{- define "check-variable" -}}
{{- $name := last . }}
{{- if regexMatch "(?i)^elastic[-_]?comm" $name }}
{{- $setting := $name | trimPrefix "ELASTIC_COMM_" | lower | regexQuoteMeta }}
{{- $is_listed := regexMatch (printf "(?m)^\\|[^|]*`%s`" $setting) ((first .).Files.Get "files/settings.md") }}
{{- if not (and (regexMatch "^ELASTIC_COMM_[A-Z_]+$" $name) (or $is_listed (eq $setting "config"))) }}
{{- fail (printf "env.%s is not a setting; see docs/reference/settings.md" $name) }}
{{- end }}
{{- end }}
{{- end -}}

{{/* It comes first in each file, before any value is read. */}}
{{- define "prepare" -}}
{{- include "drop-nulls" .Values }}
{{- with lookup "batch/v1" "Job" .Release.Namespace .Release.Name }}
{{- if not (dig "spec" "template" "metadata" "labels" "elastic-comm/watcher" "" .) }}
{{- fail "a Job of this name exists that this version of the chart did not make. To resize it, use its own chart or patch its spec.parallelism" }}
{{- end }}
{{- if dig "metadata" "annotations" "elastic-comm/outcome" "" . }}
{{- fail "this training has ended; give the next submission a new name" }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The fields that the workers' pods and the watcher's have in common. */}}
{{- define "placement" -}}
{{- $tolerations := list }}
{{- $named := list }}
{{- range .Values.tolerations }}{{ $named = append $named .key }}{{ end }}
{{- /* Before the user's, since the first that matches counts. Kubernetes's own allow 300 s. */}}
{{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
{{- if not (has . $named) }}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" $.Values.deadNodeSeconds) }}
{{- end }}
{{- end -}}
tolerations: {{ concat $tolerations (.Values.tolerations | default list) | toJson }}
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}
