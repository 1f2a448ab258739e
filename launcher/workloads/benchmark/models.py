"""What is known about the named models: which benchmark has them, their size, and how many images fit a GPU."""

import re
from itertools import product


def _family(*parts: str) -> set[str]:
    """Return every name made of one choice from each part. A part lists its choices, where - is none."""
    return {"".join(choice).replace("-", "") for choice in product(*map(str.split, parts))}


MODELS = {
    "tf_cnn_benchmarks": {
        *_family("trivial lenet alexnet googlenet overfeat inception3 inception4 resnet50_v1.5 ncf deepspeech2"),
        *_family("mobilenet nasnet nasnetlarge ssd300 densenet40_k12 densenet100_k12 densenet100_k24"),
        *_family("vgg", "11 16 19"),
        *_family("resnet", "20 32 44 56 110 50 101 152", "- _v2"),
        *_family("official_resnet", "18 34 50 101 152 200", "- _v2"),
    },
    "cnn": {
        *_family("tiny alexnet resnet20 resnet20b inception3 inceptionv3 inceptionresnetv2 xception"),
        *_family("- keras", "mobilenet vgg16 vgg19"),
        *_family("convnext", "tiny small base large xlarge"),
        *_family("densenet", "121 169 201"),
        *_family("efficientnet", "b0 b1 b2 b3 b4 b5 b6 b7 v2b0 v2b1 v2b2 v2b3 v2s v2m v2l"),
        *_family("mobilenet", "v2 v3small v3large"),
        *_family("nasnet", "mobile large"),
        *_family("- keras", "resnet", "50 101 152", "- v2"),
    },
}


def has_model(workload: str, model: str) -> bool:
    return (model.lower().replace("_", "") if workload == "cnn" else model) in MODELS[workload]


# As counted in tf_cnn_benchmarks or else in Keras. The two differ by under 1%.
MILLION_WEIGHTS = {
    "alexnet": 61.8,
    "convnexttiny": 28.6,
    "densenet121": 8.06,
    "efficientnetb0": 5.33,
    "googlenet": 7.00,
    "inception3": 23.8,
    "inception4": 42.6,
    "inceptionv3": 23.9,
    "lenet": 2.17,
    "mobilenet": 3.51,
    "mobilenetv2": 3.54,
    "overfeat": 145.9,
    "resnet20": 0.270,
    "resnet50": 25.6,
    "resnet50v1.5": 25.6,
    "resnet101": 44.6,
    "resnet152": 60.2,
    "tiny": 0.106,
    "trivial": 4.26,
    "vgg11": 132.9,
    "vgg16": 138.4,
    "vgg19": 143.7,
    "xception": 22.9,
}


def model_bytes(model: str) -> float | None:
    """Return the size of the weights. They travel as 32-bit numbers, whatever the precision of the computation."""
    millions = MILLION_WEIGHTS.get(model.lower().replace("_", ""))
    return millions and millions * 4e6


IMAGES_PER_GIB = {
    r"alexnet|overfeat|lenet|trivial|tiny|resnet(20|32|44|56|110)(v2)?$": 128 / 3,
    r"inception4|inceptionresnet|nasnetlarge|convnext|efficientnet(b[3-7]|v2[sml])": 4 / 3,
    r"(official)?resnet(101|152|200)|ssd300|xception|densenet": 8 / 3,
}
USUAL_IMAGES_PER_GIB = 16 / 3
"""This is for fp32, and holds for resnet50, inception3 and vgg16 among others."""


def batch_for_memory(model: str, memory_mib: float, precision: str) -> int:
    """Return the batch size at which `batch_size=auto` starts."""
    name = model.lower().replace("_", "")
    per_gib = next((count for names, count in IMAGES_PER_GIB.items() if re.match(names, name)), USUAL_IMAGES_PER_GIB)
    gib = memory_mib / 1024
    nominal = max(gib, min(round(gib), gib * 1.03))  # A card reports a little less.
    batch = int(nominal * per_gib * (1 if precision == "fp32" else 2))
    return max(batch - batch % 8 if batch > 8 else batch, 1)  # Tensor cores want multiples of 8.
