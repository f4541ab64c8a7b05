# For a model that is split over two GPUs of one node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../../bases/gpu]
patches:
  - target: {kind: Server}
    patch: |
      - {op: replace, path: /metadata/name, value: llm-two-gpus}
      - {op: replace, path: /spec/capabilities/1, value: llm-two-gpus}
      - op: replace
        path: /spec/podSpec/containers/0/resources
        value:
          requests: {cpu: 8, memory: 48Gi}
          limits: {memory: 48Gi, nvidia.com/gpu: 2}
components: [../../site]
