{{/* The spec of a pod of workers. */}}
{{- define "pod" -}}
{{- $group := .Values.group }}
{{- $workers := int .Values.workersPerPod }}
{{- $env := dict
  "ELASTIC_COMM_CONTROLLER" .Values.controller
  "ELASTIC_COMM_JOB" (include "job" .)
  "ELASTIC_COMM_HOST" (dict "valueFrom" (dict "fieldRef" (dict "fieldPath" "spec.nodeName")))
  "ELASTIC_COMM_HOST_SIZE" $workers
  "ELASTIC_COMM_TOKEN_FILE" "/run/elastic-comm/job/token"
  "ELASTIC_COMM_CONNECT_TIMEOUT" "120"
  "ELASTIC_COMM_METRICS_PORT" "7460"
  "HOME" "/tmp" }}
{{- if .Values.tls.enabled }}
{{- $_ := set $env "ELASTIC_COMM_TLS_CA" "/run/elastic-comm/job/ca.crt" }}
{{- end }}
{{- if .Values.tls.mutual }}
{{- $_ := set $env "ELASTIC_COMM_TLS_CERT" "/run/elastic-comm/job/tls.crt" }}
{{- $_ := set $env "ELASTIC_COMM_TLS_KEY" "/run/elastic-comm/job/tls.key" }}
{{- end }}
{{- range $name, $value := .Values.env }}
{{- if not (kindIs "invalid" $value) }}{{ include "check-variable" (list $ $name) }}{{ end }}
{{- $_ := set $env $name $value }}
{{- end -}}
{{ include "placement" . }}
# The launcher's own grace ends first, so that it can report the workers that it kills.
terminationGracePeriodSeconds: {{ add .Values.gracePeriod 5 }}
automountServiceAccountToken: {{ .Values.automountServiceAccountToken }}
{{- range $key := list "affinity" "topologySpreadConstraints" "serviceAccountName" "schedulerName" "runtimeClassName" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- if .Values.hostNetwork }}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
containers:
  - name: workers
    image: {{ quote .Values.image }}
    command:
      - elastic-comm
      - run
      - --once
      - --nproc-per-node={{ $workers }}
      - --size={{ mul $workers $group.startPods }}
      - --min-size={{ mul $workers $group.minPods }}
      - --max-size={{ mul $workers $group.maxPods }}
      - --grace-period={{ int .Values.gracePeriod }}
      - --ready-file=/run/elastic-comm/pod/ready
    args:
      {{- range .Values.script }}
      - {{ include "text" . }}
      {{- end }}
    env:
      {{- /* Those with a source first, since $(NAME) sees only earlier variables. */}}
      {{- range $name, $value := $env }}
      {{- if kindIs "map" $value }}
      - {name: {{ quote $name }}, valueFrom: {{ toJson $value.valueFrom }}}
      {{- end }}
      {{- end }}
      {{- range $name, $value := $env }}
      {{- if not (or (kindIs "map" $value) (kindIs "invalid" $value)) }}
      - {name: {{ quote $name }}, value: {{ include "text" $value }}}
      {{- end }}
      {{- end }}
    {{- with .Values.envFrom }}
    envFrom: {{ toJson . }}
    {{- end }}
    ports:
      {{- range until $workers }}
      - {name: metrics-{{ . }}, containerPort: {{ add 7460 . }}}
      {{- end }}
    # The disruption budget counts a pod only once its workers have the state, or are spares.
    readinessProbe:
      exec: {command: [test, -e, /run/elastic-comm/pod/ready]}
      periodSeconds: 5
      timeoutSeconds: 5
    # `kubectl describe` then shows why a launcher failed.
    terminationMessagePolicy: FallbackToLogsOnError
    resources: {{ toJson .Values.resources }}
    securityContext: {{ toJson .Values.securityContext }}
    volumeMounts:
      - {name: credentials, mountPath: /run/elastic-comm/job, readOnly: true}
      - {name: elastic-comm-pod, mountPath: /run/elastic-comm/pod}
      - {name: tmp, mountPath: /tmp}
      - {name: shm, mountPath: /dev/shm}
      {{- range .Values.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
volumes:
  - name: credentials
    secret:
      secretName: {{ .Values.secret | default .Release.Name | quote }}
      defaultMode: 288  # 0440
  - {name: elastic-comm-pod, emptyDir: {}}
  - {name: tmp, emptyDir: {}}
  # For data loaders. Collectives do not use it.
  - {name: shm, emptyDir: {medium: Memory}}
  {{- range .Values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}
