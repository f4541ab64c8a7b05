apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: assistant
spec:
  storageUri: s3://BUCKET/vllm
  secretName: llm-storage
  requirements: [llm-local]
  server: llm-blue
  memory: 16Gi
