# What differs from one cluster to the next, with bucket.yaml. The other folders include this one.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

# That of your SeldonRuntime.
namespace: seldon-mesh

images:
  - name: mlserver-llm-cpu
    newName: registry.example.com/mlserver-llm-cpu
    newTag: 0.1.0
  - name: mlserver-llm-cuda
    newName: registry.example.com/mlserver-llm-cuda
    newTag: 0.1.0
  - name: mlserver-llm-tensorrt-llm
    newName: registry.example.com/mlserver-llm-tensorrt-llm
    newTag: 0.1.0
  - name: mlserver-llm-neuron
    newName: registry.example.com/mlserver-llm-neuron
    newTag: 0.1.0

resources: [bucket.yaml]
replacements:
  - source: {kind: ConfigMap, name: site, fieldPath: data.bucket}
    targets:
      - select: {kind: Model}
        fieldPaths: [spec.storageUri]
        options: {delimiter: /, index: 2}
  - source: {kind: ConfigMap, name: site, fieldPath: metadata.namespace}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.query]
        options: {delimiter: '"', index: 1}
