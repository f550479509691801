apiVersion: v2
name: training-job
description: An elastic training job, as an example to use or to copy
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
