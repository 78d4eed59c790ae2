"""`cluster=kuberay`: a job as a RayJob on Kubernetes."""
