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
      # MLflow takes no lock while it makes its tables, so of two replicas that start together, one would crash.
      initContainers:
        - name: schema
          image: rlops:0.2.0
          command:
            - python
            - -c
            - |
              import os, sqlalchemy
              from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
              uri = os.environ["MLFLOW_BACKEND_STORE_URI"]
              with sqlalchemy.create_engine(uri, isolation_level="AUTOCOMMIT").connect() as lock:
                  lock.exec_driver_sql("select pg_advisory_lock(hashtext('mlflow schema'))")
                  SqlAlchemyStore(uri, "mlflow-artifacts:/")
          envFrom:
            - secretRef: {name: mlflow-database}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /home/rlops}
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
