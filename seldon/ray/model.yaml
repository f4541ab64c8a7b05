apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: llama-70b
spec:
  storageUri: s3://BUCKET/vllm-two-nodes
  secretName: llm-storage
  requirements: [llm-local]
  server: llm-ray
  memory: 96Gi
