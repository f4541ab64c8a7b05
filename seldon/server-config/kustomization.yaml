# The ServerConfig mlserver-llm: your installation's own mlserver, with volumes that fit LLMs.
# So it keeps your agent's image and TLS settings. First, and again after an upgrade of Core 2:
#
#   kubectl get serverconfig mlserver -n <the operator's namespace> -o yaml > installed.yaml
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [installed.yaml, values.yaml]
patches:
  - path: volumes.yaml
    target: {kind: ServerConfig}
  # A new name, and none of Helm's claims to it.
  - target: {kind: ServerConfig}
    patch: |
      - {op: replace, path: /metadata/name, value: mlserver-llm}
      - {op: add, path: /metadata/annotations, value: {}}
      - {op: add, path: /metadata/labels, value: {}}
replacements:
  - source: {kind: ConfigMap, name: values, fieldPath: data.overcommitPercentage}
    targets:
      - select: {kind: ServerConfig}
        fieldPaths:
          - spec.podSpec.containers.[name=agent].env.[name=SELDON_OVERCOMMIT_PERCENTAGE].value
  - source: {kind: ConfigMap, name: values, fieldPath: data.parallelWorkers}
    targets:
      - select: {kind: ServerConfig}
        fieldPaths:
          - spec.podSpec.containers.[name=mlserver].env.[name=MLSERVER_PARALLEL_WORKERS].value
