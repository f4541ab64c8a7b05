# Three small models on one GPU of 24 GB, with a fourth place kept free for updates.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../bases/gpu, models.yaml]
patches:
  - target: {kind: Server}
    patch: |
      - {op: replace, path: /metadata/name, value: llm-shared}
      - {op: replace, path: /spec/capabilities/1, value: llm-shared}
components: [../site]
