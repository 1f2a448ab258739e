"""Trains with one rank and with two, and prints as JSON how their weights compare, and what PyTorch counts.

The ranks are forked, so that PyTorch and Transformers are imported only once.
"""

import json
import multiprocessing
import os
import sys
from argparse import Namespace
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, LlamaForCausalLM, ResNetForImageClassification

from launcher.payload.pytorch.training import Training
from launcher.workloads.torch.models import MODELS

CASES = list(product(["llama-tiny", "resnet-tiny"], ["ddp", "fsdp"]))
folder = Path(sys.argv[1])
kept = []  # Freeing a model can deadlock with gloo's threads.


def weights(model):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return torch.cat([value.flatten().double() for value in state.values()])


def collectives_in_a_step(training):
    before = dist.group.WORLD._get_sequence_number_for_group()
    training.step()
    return dist.group.WORLD._get_sequence_number_for_group() - before


def train(rank, ranks, batch_size):
    name = f"{ranks}x{batch_size}"
    dist.init_process_group("gloo", f"file://{folder}/{name}.store", rank=rank, world_size=ranks)
    found = {}
    for model, strategy in CASES:
        flags = Namespace(strategy=strategy, precision="fp32", optimizer="momentum", compile=False, input_size=32)
        flags.batch_size = batch_size
        training = Training(MODELS[model].configuration, flags, torch.device("cpu"))
        for module in training.model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):  # In training it would normalise by one rank's samples.
                module.eval()
        before = weights(training.model)
        counts = [collectives_in_a_step(training) for _ in range(3)]
        change = weights(training.model) - before
        with training.without_communication():
            loss = training.step()
            counts.append(collectives_in_a_step(training))
        found[f"{model} {strategy}"] = {"start": before, "change": change, "collectives": counts, "loss": loss.item()}
    if rank == 0:
        torch.save(found, folder / name)
    dist.destroy_process_group()
    os._exit(0)  # Freeing the model can deadlock with gloo's threads.


def run(ranks, batch_size):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=train, args=(rank, ranks, batch_size)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return torch.load(folder / f"{ranks}x{batch_size}")


def distance(one, other):
    return ((one["change"] - other["change"]).norm() / one["change"].norm()).item()


def count(model):
    config = AutoConfig.for_model(**model.configuration)
    with torch.device("meta"):
        if config.model_type == "llama":
            return {"parameters": LlamaForCausalLM(config).num_parameters()}
        network = ResNetForImageClassification(config).eval()
        with FlopCounterMode(display=False) as counter:
            network(torch.empty(1, 3, model.input_size, model.input_size))
    return {"parameters": network.num_parameters(), "multiply_adds": counter.get_total_flops() // 2}


def compiled_attention():
    """Return whether each attention call that torch.compile sees in a Llama under DDP is causal and has no mask."""
    calls = []

    def note_calls(graph, inputs):
        calls.extend(node.kwargs for node in graph.graph.nodes if "scaled_dot_product" in str(node.target))
        return graph.forward

    torch.compile = partial(torch.compile, backend=note_calls)
    dist.init_process_group("gloo", f"file://{folder}/compiled.store", rank=0, world_size=1)
    flags = Namespace(strategy="ddp", precision="fp32", optimizer="sgd", compile=True, input_size=32, batch_size=2)
    kept.append(Training(MODELS["llama-tiny"].configuration, flags, torch.device("cpu")))
    kept[-1].step()
    return [call["is_causal"] and call["attn_mask"] is None for call in calls]


torch.set_num_threads(1)
one, two, half = run(1, 4), run(2, 2), run(1, 2)
cases = {
    case: {
        "same_start": torch.equal(one[case]["start"], two[case]["start"]),
        "two_ranks": distance(one[case], two[case]),
        "half_the_batch": distance(one[case], half[case]),
        "collectives": two[case]["collectives"],
        "compute_only_loss": two[case]["loss"],
    }
    for case in one
}
counts = {name: count(model) for name, model in MODELS.items()}
print(json.dumps({"cases": cases, "counts": counts, "compiled_attention": compiled_attention()}), flush=True)
os._exit(0)
