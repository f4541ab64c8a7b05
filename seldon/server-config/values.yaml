# Read by kustomize, and never sent to the cluster.
apiVersion: v1
kind: ConfigMap
metadata:
  name: values
  annotations:
    config.kubernetes.io/local-config: "true"
data:
  # Over its memory, the agent swaps models in and out as requests come. An LLM loads for minutes.
  overcommitPercentage: "0"
  # The runtime has a process for each model, so MLServer's pool would stand idle.
  parallelWorkers: "0"
