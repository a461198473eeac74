# Every pod mounts it, so that a shard can come back on any node. Its class must support `flock`.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: embedserve
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 200Gi }
