# launcher sweep docs/examples/scaling.yaml
provider: local
model: resnet20
num_batches: 100
repeats: 2
matrix:
  num_workers: [1, 2, 4]
