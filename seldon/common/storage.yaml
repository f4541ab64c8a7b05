# An rclone remote. This one uses the pod's AWS identity, so it holds no key.
apiVersion: v1
kind: Secret
metadata:
  name: llm-storage
stringData:
  s3: |
    type: s3
    name: s3
    parameters:
      provider: AWS
      region: us-east-1
      env_auth: "true"
