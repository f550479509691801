{{/* Short enough for "-etcd" and the hash that a StatefulSet adds in a label. */}}
{{- define "name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- $name | replace "." "-" | trunc 47 | trimSuffix "-" -}}
{{- end -}}

{{- define "host" -}}
{{ include "name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "labels" -}}
app.kubernetes.io/name: elastic-comm
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "controller.labels" -}}
{{ include "labels" . }}
app.kubernetes.io/component: controller
{{- end -}}

{{- define "etcd.labels" -}}
{{ include "labels" . }}
app.kubernetes.io/component: etcd
{{- end -}}

{{- define "etcd.domain" -}}
{{ include "name" . }}-etcd.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{/* The bundled members' host names, with spaces between. */}}
{{- define "etcd.hosts" -}}
{{- range $i := until (int .Values.etcd.bundled.members) -}}
{{ if $i }} {{ end }}{{ include "name" $ }}-etcd-{{ $i }}.{{ include "etcd.domain" $ }}
{{- end -}}
{{- end -}}

{{/* Takes the root and a pod's labels. */}}
{{- define "pod" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{- last . | nindent 14 }}
{{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" }}
{{- with get $values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* Takes the root, a Secret's name and the names for its certificate. An upgrade keeps it. */}}
{{- define "certificate" -}}
{{- $root := index . 0 }}{{ $name := index . 1 }}{{ $hosts := index . 2 -}}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  labels: {{- include "labels" $root | nindent 4 }}
data:
{{- with (lookup "v1" "Secret" $root.Release.Namespace $name).data }}
  {{- toYaml . | nindent 2 }}
{{- else }}
  {{- $authority := genCAWithKey (printf "%s-ca" $name) 3650 (genPrivateKey "ecdsa") }}
  {{- $issued := genSignedCertWithKey $name nil $hosts 3650 $authority (genPrivateKey "ecdsa") }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $issued.Cert }}
  tls.key: {{ b64enc $issued.Key }}
{{- end }}
{{- end -}}
