apiVersion: v2
name: elastic-comm
description: A replicated elastic-comm controller, with an etcd of its own or yours
version: 0.1.0
appVersion: 0.1.0
# gRPC probes are stable from 1.27.
kubeVersion: ">=1.27.0-0"
