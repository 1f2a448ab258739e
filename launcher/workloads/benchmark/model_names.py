"""The models that each benchmark has, so that a sweep can tell a slip from a model that only the other one has."""

from itertools import product


def _family(*parts: str) -> set[str]:
    """Each part lists its choices, where - is none."""
    return {"".join(each).replace("-", "") for each in product(*map(str.split, parts))}


MODELS = {
    "tf_cnn_benchmarks": {
        *_family("trivial lenet alexnet googlenet overfeat inception3 inception4 resnet50_v1.5 ncf deepspeech2"),
        *_family("mobilenet nasnet nasnetlarge ssd300 densenet40_k12 densenet100_k12 densenet100_k24"),
        *_family("vgg", "11 16 19"),
        *_family("resnet", "20 32 44 56 110 50 101 152", "- _v2"),
        *_family("official_resnet", "18 34 50 101 152 200", "- _v2"),
    },
    "cnn": {
        *_family("tiny alexnet resnet20 inception3 inceptionv3 inceptionresnetv2 vgg16 vgg19 xception"),
        *_family("convnext", "tiny small base large xlarge"),
        *_family("densenet", "121 169 201"),
        *_family("efficientnet", "b0 b1 b2 b3 b4 b5 b6 b7 v2b0 v2b1 v2b2 v2b3 v2s v2m v2l"),
        *_family("mobilenet", "- v2 v3small v3large"),
        *_family("nasnet", "mobile large"),
        *_family("resnet", "50 101 152", "- v2"),
    },
}


def has_model(workload: str, model: str) -> bool:
    return (model.lower().replace("_", "") if workload == "cnn" else model) in MODELS[workload]
