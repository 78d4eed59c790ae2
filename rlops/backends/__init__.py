"""Where a job runs: this machine, a Ray cluster or KubeRay. Also the dev cluster of `make cluster-up`."""
