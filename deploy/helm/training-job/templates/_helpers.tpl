{{/* A value as a quoted string. `quote` would turn 1000000 into 1e+06. */}}
{{- define "text" -}}
{{ ternary . (toJson .) (kindIs "string" .) | toJson }}
{{- end -}}
