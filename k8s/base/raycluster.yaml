# In each group, /dev/shm is larger than the object store, and counts towards the memory limit.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rlops
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}  # the operator keeps it in the Secret `rlops`
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 120
    # The operator adds this container, and gives it no writable volume but Ray's log folder.
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: &start {object-store-memory: "1500000000"}
    template:
      metadata: &metadata
        labels: {app.kubernetes.io/component: ray}
      spec:
        enableServiceLinks: false
        # `ray start` reaps no orphans, and Ray takes an unreaped process for one that has yet to stop.
        shareProcessNamespace: true
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 1000
          fsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: rlops:0.2.0
            # The operator runs this before `ray start`. With the file, Ray asks no cloud metadata address.
            command: ["echo 'provider: {type: local}' >~/ray_bootstrap_config.yaml"]
            env: &env
              - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
              - {name: RLOPS_NOTICE_FOLDER, value: /tmp}
              # Ray would drain until it is killed, and the head then takes a minute to miss the node.
              - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "1"}
            # Tells the runs on this pod that it is going, and waits while they save.
            lifecycle: &notice
              preStop:
                exec:
                  command:
                    - bash
                    - -c
                    - cd "$RLOPS_NOTICE_FOLDER" && flock rlops-notice.lock flock rlops-runs.lock sleep 3
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
            securityContext: &container-security
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts: &mounts
              - {name: shm, mountPath: /dev/shm}
              - {name: tmp, mountPath: /tmp}
              - {name: home, mountPath: /home/rlops}
        volumes: &volumes
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 2Gi}
          - {name: tmp, emptyDir: {}}
          - {name: home, emptyDir: {}}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: *start
      template:
        metadata: *metadata
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          shareProcessNamespace: true
          securityContext: *pod-security
          containers:
            - name: ray
              image: rlops:0.2.0
              env: *env
              lifecycle: *notice
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}
              securityContext: *container-security
              volumeMounts: *mounts
          volumes: *volumes
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 0  # the gpu and production overlays raise it
      rayStartParams: *start
      template:
        metadata: *metadata
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          shareProcessNamespace: true
          securityContext: *pod-security
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: rlops:0.2.0-cuda
              env: *env
              lifecycle: *notice
              resources:
                requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
              securityContext: *container-security
              volumeMounts: *mounts
          volumes: *volumes
