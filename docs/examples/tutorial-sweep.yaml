# The sweep of docs/tutorial.md. It needs 4 vCPUs, which fits the quota of a new AWS account.
run: tutorial
workload: cnn
worker_type: c5.large
colocate_ps: true
num_batches: 200
repeats: 2
max_cost: 1  # US dollars.
matrix:
  num_workers: [1, 2]
