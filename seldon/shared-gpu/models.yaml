# Each takes a fifth of the GPU, by `gpu_memory_utilization` in its settings, and claims a quarter
# of the Server's memory. An update loads the new version first, so make one at a time.
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: shared-chat
spec:
  storageUri: s3://BUCKET/shared-chat
  secretName: llm-storage
  requirements: [llm-local]
  server: llm-shared
  memory: 6Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: shared-code
spec:
  storageUri: s3://BUCKET/shared-code
  secretName: llm-storage
  requirements: [llm-local]
  server: llm-shared
  memory: 6Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: shared-summary
spec:
  storageUri: s3://BUCKET/shared-summary
  secretName: llm-storage
  requirements: [llm-local]
  server: llm-shared
  memory: 6Gi
