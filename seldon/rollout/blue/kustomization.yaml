# A model that fills its GPU, before an update. ../green is the update.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../../bases/gpu, model.yaml]
patches:
  - target: {kind: Server}
    patch: |
      - {op: replace, path: /metadata/name, value: llm-blue}
      - {op: replace, path: /spec/capabilities/1, value: llm-blue}
components: [../../site]
