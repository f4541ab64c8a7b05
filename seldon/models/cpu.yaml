# `memory` is the weights, the process, and the KV cache once it is full.
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: chat
  labels: {example: quickstart}
spec:
  storageUri: s3://BUCKET/quickstart
  secretName: llm-storage
  requirements: [llm-local, llm-cpu]
  memory: 6Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: completions
  labels: {example: completions}
spec:
  storageUri: s3://BUCKET/completions
  secretName: llm-storage
  requirements: [llm-local, llm-cpu]
  memory: 6Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: int8
  labels: {example: int8}
spec:
  storageUri: s3://BUCKET/int8
  secretName: llm-storage
  requirements: [llm-local, llm-cpu]
  memory: 6Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: int4
  labels: {example: int4}
spec:
  storageUri: s3://BUCKET/int4
  secretName: llm-storage
  requirements: [llm-local, llm-cpu]
  memory: 6Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: kv-cache
  labels: {example: kv-cache}
spec:
  storageUri: s3://BUCKET/kv-cache
  secretName: llm-storage
  requirements: [llm-local, llm-cpu]
  memory: 6Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: prompt-template
  labels: {example: prompt-template}
spec:
  storageUri: s3://BUCKET/prompt-template
  secretName: llm-storage
  requirements: [llm-local, llm-cpu]
  memory: 3Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: seldon-local
  labels: {example: seldon-local}
spec:
  storageUri: s3://BUCKET/seldon-local
  secretName: llm-storage
  requirements: [llm-local, llm-cpu]
  memory: 6Gi
