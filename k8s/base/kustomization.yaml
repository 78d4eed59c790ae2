apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rlops
resources:
  - namespace.yaml
  - rbac.yaml
  - network-policies.yaml
  - mlflow.yaml
  - raycluster.yaml
