{{- $group := .Values.group }}
{{- $workers := int .Values.workersPerPod }}
{{- if or (gt (int $group.minPods) (int $group.startPods)) (gt (int $group.startPods) (int $group.maxPods)) }}
{{- fail "group.startPods must be from group.minPods to group.maxPods" }}
{{- end }}
{{- if and .Release.IsInstall (lt (int .Values.pods) (int $group.startPods)) }}
{{- fail "pods is below group.startPods, so the job would never start" }}
{{- end }}
{{- $env := dict
  "ELASTIC_COMM_CONTROLLER" .Values.controller
  "ELASTIC_COMM_JOB" .Release.Name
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
{{- end -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ quote .Release.Name }}
spec:
  # Without `completions`, lost pods are replaced until one succeeds: that is, until training ends.
  parallelism: {{ .Values.pods }}
  backoffLimit: {{ .Values.backoffLimit }}
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      labels:
        elastic-comm/client: "true"
        elastic-comm/job: {{ quote .Release.Name }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      restartPolicy: Never
      # The launcher's own grace ends first, so that it can report the workers that it kills.
      terminationGracePeriodSeconds: {{ add .Values.gracePeriod 5 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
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
            - --grace-period={{ .Values.gracePeriod }}
          args:
            {{- range .Values.script }}
            - {{ include "text" . }}
            {{- end }}
          env:
            {{- range $name, $value := mergeOverwrite $env .Values.env }}
            - {name: {{ quote $name }}, value: {{ include "text" $value }}}
            {{- end }}
          ports:
            {{- range until $workers }}
            - {name: metrics-{{ . }}, containerPort: {{ add 7460 . }}}
            {{- end }}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /run/elastic-comm/job, readOnly: true}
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
        - {name: tmp, emptyDir: {}}
        # For data loaders. Collectives do not use it.
        - {name: shm, emptyDir: {medium: Memory}}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
