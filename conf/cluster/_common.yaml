address: null  # of the cluster's Jobs API
nodes: []  # plan for these nodes, such as [{cpus: 16, gpus: 2, count: 4}]; empty: ask the cluster
wait_s: 600  # how long an autoscaling cluster may take to supply the plan
