# All that `cluster=kuberay` needs. Bind the role to your users, or launch as this service account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rlops-launcher
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rlops-launcher
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create, get, list, delete]
  - apiGroups: [ray.io]
    resources: [rayclusters]
    verbs: [get]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]  # why a job waits in its queue
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps]  # a job's code
    verbs: [create]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rlops-launcher
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: rlops-launcher
subjects:
  - kind: ServiceAccount
    name: rlops-launcher
