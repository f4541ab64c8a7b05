# Runs an image from docker/Dockerfile.vendor, on one Inferentia2 chip, which has two cores.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../gpu]
patches:
  - target: {kind: Server}
    patch: |
      - {op: replace, path: /metadata/name, value: llm-neuron}
      - {op: replace, path: /spec/capabilities/1, value: llm-neuron}
      - {op: replace, path: /spec/podSpec/containers/0/image, value: mlserver-llm-neuron}
      - {op: replace, path: /spec/podSpec/tolerations/0/key, value: aws.amazon.com/neuron}
      # The compiler holds the weights in host memory.
      - op: replace
        path: /spec/podSpec/containers/0/resources
        value:
          requests: {cpu: 8, memory: 96Gi}
          limits: {memory: 96Gi, aws.amazon.com/neuron: 1}
