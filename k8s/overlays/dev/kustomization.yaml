# Small enough for a laptop's cluster: no GPUs, and at most two workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: RayCluster}
    patch: |-
      - op: replace
        path: /spec/headGroupSpec/template/spec/containers/0/resources
        value: {requests: {cpu: 500m, memory: 2Gi}, limits: {cpu: "2", memory: 6Gi}}
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
        value: {requests: {cpu: 250m, memory: 1Gi}, limits: {cpu: "2", memory: 4Gi}}
      - op: replace
        path: /spec/workerGroupSpecs/0/maxReplicas
        value: 2
