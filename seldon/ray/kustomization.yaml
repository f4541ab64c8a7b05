# vLLM over two nodes of four GPUs. The Server's pod is one of them, and KubeRay runs the other.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../bases/gpu, ray-cluster.yaml, network-policy.yaml, model.yaml]
patches:
  - path: join.yaml
    target: {kind: Server}
components: [../site]
