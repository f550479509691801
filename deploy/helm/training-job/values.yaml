# The release's name is the job's. Give each submission a new one.

# Build it from deploy/docker/worker.Dockerfile, and add your code.
image: elastic-comm-worker:0.1.0
imagePullSecrets: []
# What follows `elastic-comm run`.
script: [/opt/elastic-comm/examples/train_numpy.py]
env: {}

controller: elastic-comm.elastic-comm.svc:7450
# A Secret with this job's `token`, and `ca.crt` for TLS. The release's name if empty.
secret: ""
tls:
  enabled: true
  mutual: false  # The Secret then has tls.crt and tls.key too.

# Change it at any time to grow or shrink the group. Pods beyond group.maxPods are spares.
pods: 5
# These, and all else that a pod is made from, are fixed once installed.
group:
  startPods: 2
  minPods: 1
  maxPods: 4
workersPerPod: 8

# Seconds that a preempted pod has to finish its step and leave.
gracePeriod: 60
# Failed pods until the job fails. Preemption and scaling down do not count.
backoffLimit: 100

# For each pod. Your RDMA device plug-in decides that resource's name; null drops a line.
resources:
  requests: {cpu: "32", memory: 256Gi}
  limits:
    nvidia.com/gpu: 8
    rdma/hca: 1
# Such as k8s.v1.cni.cncf.io/networks, which attaches an SR-IOV network.
podAnnotations: {}
# For data and checkpoints.
volumes: []
volumeMounts: []
priorityClassName: ""
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

networkPolicy:
  enabled: true
  # Who may reach a worker besides its job's pods: the controller, for `dump`, and Prometheus.
  from:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: elastic-comm}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
