provider: local
python: python3
num_ps: 0
num_batches: 20
batch_size: [8, 16]
