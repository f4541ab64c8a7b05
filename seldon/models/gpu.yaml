# Each fills its GPUs, so it claims over half of its Server's memory, and gets a replica to itself.
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: gpu
  labels: {example: gpu}
spec:
  storageUri: s3://BUCKET/gpu
  secretName: llm-storage
  requirements: [llm-local, llm-gpu]
  memory: 16Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: awq
  labels: {example: awq}
spec:
  storageUri: s3://BUCKET/awq
  secretName: llm-storage
  requirements: [llm-local, llm-gpu]
  memory: 16Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: gptq
  labels: {example: gptq}
spec:
  storageUri: s3://BUCKET/gptq
  secretName: llm-storage
  requirements: [llm-local, llm-gpu]
  memory: 16Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: bitsandbytes-4bit
  labels: {example: bitsandbytes-4bit}
spec:
  storageUri: s3://BUCKET/bitsandbytes-4bit
  secretName: llm-storage
  requirements: [llm-local, llm-gpu]
  memory: 16Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: fp8
  labels: {example: fp8}
spec:
  storageUri: s3://BUCKET/fp8
  secretName: llm-storage
  requirements: [llm-local, llm-gpu]
  memory: 16Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: vllm
  labels: {example: vllm}
spec:
  storageUri: s3://BUCKET/vllm
  secretName: llm-storage
  requirements: [llm-local, llm-gpu]
  memory: 16Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: vllm-awq
  labels: {example: vllm-awq}
spec:
  storageUri: s3://BUCKET/vllm-awq
  secretName: llm-storage
  requirements: [llm-local, llm-gpu]
  memory: 16Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: vllm-gptq
  labels: {example: vllm-gptq}
spec:
  storageUri: s3://BUCKET/vllm-gptq
  secretName: llm-storage
  requirements: [llm-local, llm-gpu]
  memory: 16Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: deepspeed-wf6af16
  labels: {example: deepspeed-wf6af16}
spec:
  storageUri: s3://BUCKET/deepspeed-wf6af16
  secretName: llm-storage
  requirements: [llm-local, llm-gpu]
  memory: 16Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: tensor-parallel
  labels: {example: tensor-parallel}
spec:
  storageUri: s3://BUCKET/tensor-parallel
  secretName: llm-storage
  requirements: [llm-local, llm-two-gpus]
  memory: 32Gi
---
apiVersion: mlops.seldon.io/v1alpha1
kind: Model
metadata:
  name: deepspeed
  labels: {example: deepspeed}
spec:
  storageUri: s3://BUCKET/deepspeed
  secretName: llm-storage
  requirements: [llm-local, llm-two-gpus]
  memory: 32Gi
