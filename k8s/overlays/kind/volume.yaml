apiVersion: v1
kind: PersistentVolume
metadata:
  name: rlops-mlflow
spec:
  storageClassName: rlops-host
  accessModes: [ReadWriteOnce]
  capacity: {storage: 20Gi}
  hostPath: {path: /rlops-mlflow}
