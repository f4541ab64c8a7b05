# The same name, so this is a new version. The old one serves until it is loaded.
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: assistant
spec:
  storageUri: s3://BUCKET/vllm-gptq
  secretName: llm-storage
  requirements: [llm-local]
  server: llm-green
  memory: 16Gi
