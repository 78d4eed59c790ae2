address: null  # cluster=ray's dashboard; null: RAY_ADDRESS, else the one from `make cluster-up`
nodes: []  # plan for these nodes, such as [{cpus: 16, gpus: 2, count: 4}]; empty: ask the cluster
wait_s: 600  # how long to wait for a connection, for a job to start, or for nodes outside a RayJob
max_jobs: null  # the most runs of a sweep or search at once; null: as many as fit, or 8 where nodes come on demand
