# Once for each namespace.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [network-policy.yaml, storage.yaml]
components: [../site]
