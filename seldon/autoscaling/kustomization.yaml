# KEDA scales the Model, and Core 2 makes the Server follow it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../bases/gpu, model.yaml, scaled-object.yaml, pod-monitor.yaml]
patches:
  - target: {kind: Server}
    patch: |
      - {op: replace, path: /metadata/name, value: llm-scaled}
      - {op: replace, path: /spec/capabilities/1, value: llm-scaled}
      - {op: add, path: /spec/minReplicas, value: 1}
      - {op: add, path: /spec/maxReplicas, value: 4}
components: [../site]
