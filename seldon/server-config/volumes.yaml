# Each replica gets both claims. A StatefulSet's claims can't be changed, so size them first.
apiVersion: mlops.seldon.io/v1alpha1
kind: ServerConfig
metadata:
  name: mlserver
  # Drops what ties the exported copy to its original.
  creationTimestamp: null
  generation: null
  resourceVersion: null
  uid: null
spec:
  volumeClaimTemplates:
    # What Models bring from the bucket. An update holds the old artifact, and the new one twice.
    - name: mlserver-models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
    # Downloads from the hub, and what engines compile.
    - name: llm-cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 200Gi
