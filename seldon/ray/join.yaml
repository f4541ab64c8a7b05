# Makes the Server's pod a node of the Ray cluster, since vLLM must start from one.
- {op: replace, path: /metadata/name, value: llm-ray}
- {op: replace, path: /spec/capabilities/1, value: llm-ray}
- {op: add, path: /metadata/labels/app.kubernetes.io~1instance, value: llm-ray}
- op: add
  path: /spec/podSpec/containers/0/args
  value:
    - bash
    - -ec
    - |
      until ray health-check --address "$RAY_ADDRESS"; do sleep 5; done
      ray start --address "$RAY_ADDRESS" --num-gpus 4 --object-store-memory 2000000000
      exec entrypoint
- op: add
  path: /spec/podSpec/containers/0/env/-
  value: {name: RAY_ADDRESS, value: "llm-ray-head-svc:6379"}
- op: add
  path: /spec/podSpec/containers/0/ports
  value: [{name: ray-agent, containerPort: 52365}]
# Ray's node ends when the head is lost, and only a restart joins the new one.
- op: replace
  path: /spec/podSpec/containers/0/livenessProbe/httpGet
  value: {path: /api/healthz, port: ray-agent}
# The head may have an image to pull first.
- op: add
  path: /spec/podSpec/containers/0/startupProbe
  value:
    httpGet: {path: /v2/health/live, port: server-http}
    periodSeconds: 10
    failureThreshold: 180
- op: replace
  path: /spec/podSpec/containers/0/resources
  value:
    requests: {cpu: 16, memory: 128Gi}
    limits: {memory: 128Gi, nvidia.com/gpu: 4}
