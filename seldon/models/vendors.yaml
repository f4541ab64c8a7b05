apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: tensorrt-llm
  labels: {example: tensorrt-llm}
spec:
  storageUri: s3://BUCKET/tensorrt-llm
  secretName: llm-storage
  requirements: [llm-local, llm-tensorrt]
  memory: 32Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: neuron
  labels: {example: neuron}
spec:
  storageUri: s3://BUCKET/neuron
  secretName: llm-storage
  requirements: [llm-local, llm-neuron]
  memory: 64Gi
