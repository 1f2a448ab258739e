# The 2017 experiment on today's instances: ResNet-50 on 8 workers of 8 GPUs, with 4 parameter servers.
# On p2.8xlarge workers (K80s) and c5.2xlarge ps it made about 3,000 images/sec.
#
# To see the checks and the price, at no cost:
#   launcher plan --config docs/examples/imagenet-64gpu.yaml
# Without `plan`, that launches it.

run: imagenet64

num_workers: 8
worker_type: g6.48xlarge  # 8 L4 GPUs each. Needs a quota of 1,536 vCPUs for G instances.
num_ps: 4
ps_type: c6in.8xlarge  # Sustains 50 Gbit/s. Each ps receives 1.6 Gbit in every step, and sends as much.

model: resnet50  # On synthetic images of ImageNet's size, as in 2017.
batch_size: 64  # For each GPU.
num_batches: 1000
variable_update: distributed_replicated

down: true  # Terminate the nodes after the job, pass or fail.
max_hours: 1  # They power off by then, even if this computer has gone.
