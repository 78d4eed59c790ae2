pool: {}  # the tasks, in order, such as +tasks.pool.short.length=0.25
observe: false  # append the task, one-hot, to the observation
