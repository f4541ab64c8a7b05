# Read by kustomize, and never sent to the cluster.
apiVersion: v1
kind: ConfigMap
metadata:
  name: site
  annotations:
    config.kubernetes.io/local-config: "true"
data:
  bucket: YOUR-BUCKET
