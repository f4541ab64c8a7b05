apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: mlserver-llm
spec:
  selector:
    matchLabels: {app.kubernetes.io/part-of: mlserver-llm}
  podMetricsEndpoints:
    - port: server-metrics
      path: /metrics
      interval: 10s
