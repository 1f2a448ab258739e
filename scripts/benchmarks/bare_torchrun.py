"""A plain torchrun script that trains a model of the torch workload on CPUs. It shares no code with that workload.

Usage: bare_torchrun.py CONFIGURATION STRATEGY BATCH_SIZE INPUT_SIZE WARM_UP_STEPS STEPS
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

config = transformers.AutoConfig.for_model(**json.loads(sys.argv[1]))
strategy = sys.argv[2]
batch_size, input_size, warm_up_steps, steps = map(int, sys.argv[3:])

dist.init_process_group("gloo")
torch.manual_seed(0)
if config.model_type == "llama":
    model = transformers.LlamaForCausalLM(config)
    blocks = list(model.model.layers)
    tokens = torch.randint(config.vocab_size, [batch_size, input_size])
    batch, units = {"input_ids": tokens, "labels": tokens}, batch_size * input_size
else:
    model = transformers.ResNetForImageClassification(config)
    blocks = [block for stage in model.resnet.encoder.stages for block in stage.layers]
    images = torch.randn(batch_size, 3, input_size, input_size)
    batch, units = {"pixel_values": images, "labels": torch.randint(config.num_labels, [batch_size])}, batch_size
if strategy == "fsdp":
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
if config.model_type == "llama":
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
else:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

for step in range(-warm_up_steps, steps):
    if step == 0:
        dist.barrier()
        began = time.perf_counter()
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print(dist.get_world_size() * units * steps / (time.perf_counter() - began), flush=True)
dist.barrier()
dist.destroy_process_group()
os._exit(0)  # Freeing the model can deadlock with gloo's threads.
