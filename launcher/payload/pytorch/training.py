"""One rank's model, batch and optimizer, under DDP or FSDP."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed import fsdp

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=1e-3),
    "momentum": partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
    "rmsprop": partial(torch.optim.RMSprop, lr=1e-5),
    "adam": partial(torch.optim.Adam, lr=1e-5),
}
"""The learning rates are small, because every step has the same batch."""
BLOCKS = ("LlamaDecoderLayer", "ResNetBottleNeckLayer")
"""FSDP gathers the weights of one of these at a time."""


class Training:
    """The weights and the samples do not depend on the number of ranks, so every cluster does the same training."""

    def __init__(self, configuration: dict[str, Any], flags: argparse.Namespace, device: torch.device) -> None:
        self._flags = flags
        self._device = device
        self._dtype = DTYPES[flags.precision]
        self._is_llama = configuration["model_type"] == "llama"
        # A Llama that is compiled whole builds a mask for its attention, which rules out the flash kernel.
        self._compiles_blocks = flags.compile and (self._is_llama or flags.strategy == "fsdp")
        config = transformers.AutoConfig.for_model(**configuration)
        self.model = self._build_model(config)
        self.batch = self._make_batch(config)
        self.unit = "tokens/s" if self._is_llama else "images/s"
        self.units_per_step = dist.get_world_size() * flags.batch_size * (flags.input_size if self._is_llama else 1)
        # A fused optimizer would have to undo fp16's scaling itself, on sharded weights too.
        is_fused = flags.optimizer == "adam" and device.type == "cuda" and flags.precision != "fp16"
        self._optimizer = OPTIMIZERS[flags.optimizer](self.model.parameters(), **({"fused": True} if is_fused else {}))
        self._scaler = torch.amp.GradScaler(device.type, enabled=flags.precision == "fp16")

    def step(self) -> torch.Tensor:
        """Train on the batch once, and return this rank's loss."""
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            loss = self.model(**self.batch).loss
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return loss.detach()

    @contextmanager
    def without_communication(self) -> Iterator[None]:
        """Leave out the collectives. The gradients are then wrong, so the weights are frozen for good."""
        for group in self._optimizer.param_groups:
            group["lr"] = 0.0
        if self._flags.strategy == "ddp":
            with self.model.no_sync():
                yield
            return
        for module in self.model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.set_custom_all_gather(LocalCopy())
                module.set_custom_reduce_scatter(LocalCopy())
        yield

    def _build_model(self, config: Any) -> Any:
        kind = transformers.LlamaForCausalLM if self._is_llama else transformers.ResNetForImageClassification
        with torch.device("meta"):
            model = kind(config)
        torch.manual_seed(0)
        self._materialize(model, model)
        if self._flags.strategy == "fsdp":
            return self._shard(model)
        if self._device.type == "cuda":
            model.to(memory_format=torch.channels_last)  # It is faster on tensor cores, but FSDP refuses it.
        if self._flags.compile and not self._compiles_blocks:
            model.compile()
        return torch.nn.parallel.DistributedDataParallel(model)

    def _materialize(self, module: Any, model: Any) -> None:
        """Give the module random weights. FSDP shards each block at once, so that no rank holds them all."""
        for child in module.children():
            self._materialize(child, model)
        module.to_empty(device=self._device, recurse=False)
        model._init_weights(module)
        if type(module).__name__ in BLOCKS:
            if self._compiles_blocks:
                module.compile(dynamic=False)
            if self._flags.strategy == "fsdp":
                self._shard(module)

    def _shard(self, module: Any) -> Any:
        # BatchNorm needs its weights in 32 bits, as its statistics are.
        dtype = self._dtype if self._is_llama else None
        policy = fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        mesh = dist.DeviceMesh.from_group(dist.group.WORLD, self._device.type)
        return fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)

    def _make_batch(self, config: Any) -> dict[str, torch.Tensor]:
        """Return this rank's part of the cluster's batch, in which each sample has its number as its seed."""
        count, size = self._flags.batch_size, self._flags.input_size
        numbers = range(dist.get_rank() * count, (dist.get_rank() + 1) * count)
        generators = [torch.Generator().manual_seed(number) for number in numbers]
        if self._is_llama:
            samples = [torch.randint(config.vocab_size, [size], generator=generator) for generator in generators]
            tokens = torch.stack(samples).to(self._device)
            return {"input_ids": tokens, "labels": tokens}
        images = torch.stack([torch.randn(3, size, size, generator=generator) for generator in generators])
        labels = torch.tensor(numbers, device=self._device) % config.num_labels
        layout = torch.channels_last if self._device.type == "cuda" else torch.contiguous_format
        return {"pixel_values": images.to(self._device, memory_format=layout), "labels": labels}


class LocalCopy:
    """Stands in for FSDP's all-gather and reduce-scatter. It fills the output with this rank's own numbers."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        shard = min(output_tensor.numel(), input_tensor.numel())
        output_tensor.view(-1, shard).copy_(input_tensor[:shard].clone())  # An all-gather's input lies in its output.
