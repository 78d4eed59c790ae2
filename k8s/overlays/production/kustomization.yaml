# MLflow on PostgreSQL and S3-compatible storage. Create its two Secrets first: see docs/clusters.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gpu
patches:
  - path: mlflow.yaml
  - patch: |-
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: mlflow, namespace: rlops}
  - target: {kind: RayCluster}
    patch: |-
      - {op: replace, path: /spec/workerGroupSpecs/0/maxReplicas, value: 32}
