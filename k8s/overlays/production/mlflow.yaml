apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
  namespace: rlops
spec:
  replicas: 2
  strategy: {type: RollingUpdate}
  template:
    spec:
      containers:
        - name: mlflow
          envFrom:
            # MLFLOW_BACKEND_STORE_URI
            - secretRef: {name: mlflow-database}
            # MLFLOW_ARTIFACTS_DESTINATION, MLFLOW_S3_ENDPOINT_URL, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY
            - secretRef: {name: mlflow-storage}
          env:
            - {name: MLFLOW_BACKEND_STORE_URI, $patch: delete}
            - {name: MLFLOW_ARTIFACTS_DESTINATION, $patch: delete}
          volumeMounts:
            - {mountPath: /data, $patch: delete}
      volumes:
        - {name: data, $patch: delete}
