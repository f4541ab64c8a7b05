apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: answer
spec:
  storageUri: s3://BUCKET/quickstart
  secretName: llm-storage
  requirements: [llm-local, llm-cpu]
  memory: 6Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: translate
spec:
  storageUri: s3://BUCKET/prompt-template
  secretName: llm-storage
  requirements: [llm-local, llm-cpu]
  memory: 3Gi
