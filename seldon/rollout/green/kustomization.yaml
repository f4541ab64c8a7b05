# The update of ../blue, on a GPU of its own. Delete the Server llm-blue once the Model is ready.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../../bases/gpu, model.yaml]
patches:
  - target: {kind: Server}
    patch: |
      - {op: replace, path: /metadata/name, value: llm-green}
      - {op: replace, path: /spec/capabilities/1, value: llm-green}
components: [../../site]
