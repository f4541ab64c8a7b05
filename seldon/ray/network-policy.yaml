# Ray, NCCL and vLLM listen on ports of their choosing, and whoever reaches Ray can run code on it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: llm-ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: llm-ray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: llm-ray}
