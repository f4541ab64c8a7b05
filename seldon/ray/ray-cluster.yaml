apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: llm-ray
spec:
  # Every node runs the Server's image, since Ray, Python and vLLM must be the same on all.
  rayVersion: 2.56.1
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0"}
    template:
      metadata:
        labels: {app.kubernetes.io/instance: llm-ray}
      spec:
        securityContext: {runAsNonRoot: true, runAsUser: 1000}
        containers:
          - name: ray-head
            image: mlserver-llm-cuda
            env:
              # CUDA's images ask for every GPU of the node that they land on.
              - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            resources:
              requests: {cpu: 1, memory: 8Gi}
              limits: {memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpus
      # pipeline_parallel_size, less one for the Server's pod.
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {object-store-memory: "2000000000"}
      template:
        metadata:
          labels: {app.kubernetes.io/instance: llm-ray}
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: ray-worker
              image: mlserver-llm-cuda
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hf-token, key: HF_TOKEN, optional: true}
              resources:
                requests: {cpu: 16, memory: 128Gi}
                limits: {memory: 128Gi, nvidia.com/gpu: 4}
              volumeMounts:
                - {name: llm-cache, mountPath: /cache}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          volumes:
            # Each node downloads the whole checkpoint.
            - name: llm-cache
              ephemeral:
                volumeClaimTemplate:
                  spec:
                    accessModes: [ReadWriteOnce]
                    resources:
                      requests:
                        storage: 200Gi
