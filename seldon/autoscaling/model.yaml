apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: scaled
spec:
  storageUri: s3://BUCKET/vllm
  secretName: llm-storage
  requirements: [llm-local]
  server: llm-scaled
  memory: 16Gi
  # The autoscaler needs a count to start from. With bounds here, Core 2 could scale it as well.
  replicas: 1
