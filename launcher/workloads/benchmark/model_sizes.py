"""How many weights the models have, as counted in tf_cnn_benchmarks or else in Keras. The two differ by under 1%."""

MILLIONS = {
    "alexnet": 61.8,
    "convnexttiny": 28.6,
    "densenet121": 8.06,
    "efficientnetb0": 5.33,
    "googlenet": 7.00,
    "inception3": 23.8,
    "inception4": 42.6,
    "inceptionv3": 23.9,
    "lenet": 2.17,
    "mobilenet": 4.25,
    "mobilenetv2": 3.54,
    "overfeat": 145.9,
    "resnet20": 0.272,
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
    """Weights and gradients travel as 32-bit numbers, whatever the precision of the computation."""
    millions = MILLIONS.get(model.lower().replace("_", ""))
    return millions and millions * 4e6
