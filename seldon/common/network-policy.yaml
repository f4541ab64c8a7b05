# Leaves MLServer's own ports (9000, 9500) and rclone's (5572) to their pod. They load models and
# copy files for anyone who reaches them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlserver-llm
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: mlserver-llm}
  policyTypes: [Ingress]
  ingress:
    # Requests, from Envoy to the agent. Pipelines come that way too.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: seldon-envoy}
      ports: [{port: 9001}, {port: 9501}]
    # The runtime's metrics and the agent's. Name the namespace of your Prometheus.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: seldon-monitoring}
      ports: [{port: 8082}, {port: 9006}]
