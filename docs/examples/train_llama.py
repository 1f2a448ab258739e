"""Train a Llama-style model with FSDP on random tokens, and resume from the latest checkpoint. It needs torchrun."""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256},
    "tiny": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256},
}
parser = argparse.ArgumentParser()
parser.add_argument("--size", choices=SIZES, default="8b")
parser.add_argument("--tokens", type=int, default=4096, help="for each device and step")
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

with device:
    model = LlamaForCausalLM(LlamaConfig(**SIZES[args.size], num_key_value_heads=8, use_cache=False))
for module in (*model.model.layers, model):
    fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)


def state():
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


checkpoints = Path(os.environ["LAUNCHER_CHECKPOINT_DIR"])
done = max((int(path.parent.name) for path in checkpoints.glob("*/.metadata")), default=0)  # It is written last.
if done:
    dcp.load(saved := state(), checkpoint_id=checkpoints / str(done))
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

for step in range(done + 1, args.steps + 1):
    began = time.perf_counter()
    tokens = torch.randint(model.config.vocab_size, (1, args.tokens), device=device)  # Put your data here.
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss = loss.item()  # This waits for the GPU.
    if dist.get_rank() == 0:
        rate = args.tokens * dist.get_world_size() / (time.perf_counter() - began)
        print(f"step {step}: loss {loss:.3f}, {rate:.0f} tokens/sec", flush=True)
    if step % 100 == 0 or step == args.steps:
        dcp.save(state(), checkpoint_id=checkpoints / str(step))
dist.destroy_process_group()
os._exit(0)  # With gloo, PyTorch now and then aborts while Python shuts down.
