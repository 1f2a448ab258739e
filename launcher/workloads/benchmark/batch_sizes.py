"""Where `batch_size=auto` starts."""

import re

IMAGES_PER_GIB = {
    r"alexnet|overfeat|lenet|trivial|tiny|resnet(20|32|44|56|110)(v2)?$": 128 / 3,
    r"inception4|inceptionresnet|nasnetlarge|convnext|efficientnet(b[3-7]|v2[sml])": 4 / 3,
    r"(official)?resnet(101|152|200)|ssd300|xception|densenet": 8 / 3,
}
USUAL_IMAGES_PER_GIB = 16 / 3
"""In fp32, for resnet50, inception3 and vgg16 among others."""


def batch_for_memory(model: str, memory_mib: float, precision: str) -> int:
    name = model.lower().replace("_", "")
    per_gib = next((count for names, count in IMAGES_PER_GIB.items() if re.match(names, name)), USUAL_IMAGES_PER_GIB)
    gib = memory_mib / 1024
    nominal = max(gib, min(round(gib), gib * 1.03))  # A card reports a little less.
    batch = int(nominal * per_gib * (1 if precision == "fp32" else 2))
    return max(batch - batch % 8 if batch > 8 else batch, 1)  # Tensor cores want multiples of 8.
