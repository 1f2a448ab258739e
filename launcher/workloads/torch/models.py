"""The benchmark's models, as configurations for Transformers, with their size and their work."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

Strategy = Literal["ddp", "fsdp"]


@dataclass(frozen=True, kw_only=True)
class ResNet:
    unit: ClassVar = "images/s"
    optimizer: ClassVar = "sgd"
    strategy: ClassVar[Strategy] = "ddp"

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    classes: int
    input_size: int
    """The side of an image, in pixels."""
    parameters: int
    multiply_adds: int
    """Those of one image's forward pass."""

    @property
    def configuration(self) -> dict[str, Any]:
        shape = {"embedding_size": self.widths[0] // 4, "hidden_sizes": self.widths, "depths": self.depths}
        return {"model_type": "resnet", "num_labels": self.classes, **shape}

    def batch_size(self, *, on_gpu: bool) -> int:
        return 64 if on_gpu else 32

    def flops_per_unit(self, input_size: int) -> int:
        """Training costs three times the forward pass, and a multiply-add is two FLOPs."""
        return 6 * self.multiply_adds


@dataclass(frozen=True, kw_only=True)
class Llama:
    unit: ClassVar = "tokens/s"
    optimizer: ClassVar = "adam"

    layers: int
    width: int
    mlp_width: int
    heads: int
    key_value_heads: int
    vocabulary: int
    input_size: int = 2048
    """The default length of a sequence, in tokens."""
    sequences: int = 1
    strategy: Strategy = "ddp"

    @property
    def configuration(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_value_heads,
            "vocab_size": self.vocabulary,
            "use_cache": False,
        }

    @property
    def parameters(self) -> int:
        attention = 2 * self.width + 2 * self.width * self.key_value_heads // self.heads
        layer = self.width * (attention + 3 * self.mlp_width + 2)
        return self.layers * layer + self.width * (2 * self.vocabulary + 1)

    def batch_size(self, *, on_gpu: bool) -> int:
        return self.sequences

    def flops_per_unit(self, input_size: int) -> int:
        """Count as the PaLM paper and torchtitan do. Looking a token up in the embedding takes no FLOPs."""
        return 6 * (self.parameters - self.width * self.vocabulary) + 12 * self.layers * self.width * input_size


MODELS: dict[str, ResNet | Llama] = {
    "resnet-tiny": ResNet(
        widths=(64, 128, 256), depths=(1, 1, 1), classes=10, input_size=64, parameters=129_562, multiply_adds=7_391_744
    ),
    "resnet50": ResNet(
        widths=(256, 512, 1024, 2048),
        depths=(3, 4, 6, 3),
        classes=1000,
        input_size=224,
        parameters=25_557_032,
        multiply_adds=4_089_184_256,
    ),
    "llama-tiny": Llama(
        layers=2, width=128, mlp_width=384, heads=4, key_value_heads=2, vocabulary=1024, input_size=128, sequences=8
    ),
    "llama-130m": Llama(
        layers=12, width=768, mlp_width=2048, heads=12, key_value_heads=12, vocabulary=32_000, sequences=2
    ),
    "llama-1b": Llama(layers=22, width=2048, mlp_width=5632, heads=32, key_value_heads=4, vocabulary=32_000),
    "llama-8b": Llama(
        layers=32, width=4096, mlp_width=14_336, heads=32, key_value_heads=8, vocabulary=128_256, strategy="fsdp"
    ),
    "llama-70b": Llama(
        layers=80, width=8192, mlp_width=28_672, heads=64, key_value_heads=8, vocabulary=128_256, strategy="fsdp"
    ),
}
