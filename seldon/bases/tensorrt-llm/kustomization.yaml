# Runs an image from docker/Dockerfile.vendor.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../gpu]
patches:
  - target: {kind: Server}
    patch: |
      - {op: replace, path: /metadata/name, value: llm-tensorrt}
      - {op: replace, path: /spec/capabilities/1, value: llm-tensorrt}
      - {op: replace, path: /spec/podSpec/containers/0/image, value: mlserver-llm-tensorrt-llm}
      # Building an engine holds the weights in host memory.
      - op: replace
        path: /spec/podSpec/containers/0/resources
        value:
          requests: {cpu: 8, memory: 48Gi}
          limits: {memory: 48Gi, nvidia.com/gpu: 1}
