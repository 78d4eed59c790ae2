# Up to four GPU workers. The nodes need NVIDIA's device plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
patches:
  - target: {kind: RayCluster}
    patch: |-
      - {op: replace, path: /spec/workerGroupSpecs/1/maxReplicas, value: 4}
