job_name: null  # the job's name on the cluster; null: run.name and a random ending
detach: false  # submit and return; see `rlops cluster --help`
include: []  # more files or folders to upload with your code, even if git ignores them
exclude: []  # patterns not to upload, such as [videos, "*.mp4"]
pip: []  # packages or requirements files to install for this job
env_vars: {}  # for every process of the job, such as +cluster.env_vars.MUJOCO_GL=egl
tracking_uri: null  # MLflow as the nodes reach it, if that differs from tracking.uri
