# A Model for each main example. Pick one: kubectl apply -k seldon/models -l example=int8
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [cpu.yaml, gpu.yaml, s3-weights.yaml, vendors.yaml]
components: [../site]
