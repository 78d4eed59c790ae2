"""The labels and stages by which the launcher and `cluster-down` know a RayJob and its pods."""

JOB_LABEL = "rlops/job"
# The network policies in k8s/base select pods by this label.
COMPONENT_LABEL = "app.kubernetes.io/component"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# On a job that does not log to the namespace's MLflow, and so can outlive it.
OTHER_MLFLOW_LABEL = "rlops/other-mlflow"
ENDED_STAGES = ("Complete", "Failed", "ValidationFailed")
