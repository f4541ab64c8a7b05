# The weights are in the artifact, beside its settings, so the pod needs no hub and no token.
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: s3-weights
  labels: {example: s3-weights}
spec:
  storageUri: s3://BUCKET/s3-weights
  secretName: llm-storage
  requirements: [llm-local, llm-gpu]
  memory: 16Gi
