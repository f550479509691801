{{- if not .Values.etcd.endpoints }}
{{- $name := printf "%s-etcd" (include "name" .) }}
{{- $labels := include "etcd.labels" . }}
{{- $bundled := .Values.etcd.bundled }}
{{- $members := list }}
{{- range include "etcd.hosts" . | splitList " " }}
{{- $members = append $members (printf "%s=https://%s:2380" (splitList "." . | first) .) }}
{{- end -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $bundled.members }}
  serviceName: {{ $name }}
  # No member is ready before a majority runs.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "pod" (list . $labels) | nindent 6 }}
      containers:
        - name: etcd
          image: {{ quote $bundled.image }}
          command:
            - etcd
            - --name=$(POD_NAME)
            - --data-dir=/run/etcd/data/etcd
            - --initial-cluster={{ join "," $members }}
            - --initial-advertise-peer-urls=https://$(POD_NAME).{{ include "etcd.domain" . }}:2380
            - --advertise-client-urls=https://$(POD_NAME).{{ include "etcd.domain" . }}:2379
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --auto-compaction-retention=10m
            - --enable-grpc-gateway=false
            {{- range $side := list "" "peer-" }}
            - --{{ $side }}client-cert-auth
            - --{{ $side }}trusted-ca-file=/run/etcd/tls/ca.crt
            - --{{ $side }}cert-file=/run/etcd/tls/tls.crt
            - --{{ $side }}key-file=/run/etcd/tls/tls.key
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          # No liveness probe: /health fails without a majority, which no restart cures.
          readinessProbe:
            httpGet: {port: 2381, path: /health}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $bundled.resources }}
          {{- include "container" . | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /run/etcd/data}
            - {name: tls, mountPath: /run/etcd/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ $name }}, defaultMode: 288}  # 0440
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $bundled.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $bundled.storage }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
