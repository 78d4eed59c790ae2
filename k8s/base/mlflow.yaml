apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mlflow
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app.kubernetes.io/component: mlflow}
  ports:
    - {name: http, port: 5000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  replicas: 1
  strategy: {type: Recreate}  # one writer for the SQLite file
  selector:
    matchLabels: {app.kubernetes.io/component: mlflow}
  template:
    metadata:
      labels: {app.kubernetes.io/component: mlflow}
    spec:
      automountServiceAccountToken: false
      # Kubernetes would set MLFLOW_PORT=tcp://..., which MLflow reads as its own option.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mlflow
          image: rlops:0.2.0
          command: [mlflow, server, --host=0.0.0.0, --port=5000, --workers=1]
          env:
            - {name: MLFLOW_BACKEND_STORE_URI, value: "sqlite:////data/mlflow.db"}
            # Artifacts go through the server, so Ray's pods need neither the volume nor credentials.
            - {name: MLFLOW_ARTIFACTS_DESTINATION, value: /data/artifacts}
            # Any other Host header gets a 403, while the probes go on passing.
            - {name: MLFLOW_SERVER_ALLOWED_HOSTS, value: "mlflow:5000,mlflow.*.svc:5000,mlflow.*.svc.cluster.local:5000,localhost:*,127.0.0.1:*"}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
          ports:
            - {name: http, containerPort: 5000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /home/rlops}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: mlflow}
        - {name: tmp, emptyDir: {}}
        - {name: home, emptyDir: {}}
