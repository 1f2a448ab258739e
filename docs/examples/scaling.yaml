# launcher sweep docs/examples/scaling.yaml
provider: local
num_batches: 100
repeats: 2
matrix:
  model: [tiny, resnet20]
  num_workers: [1, 2, 4]
