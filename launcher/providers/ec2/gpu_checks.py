"""Refuse, before anything is spent, the GPUs that an image or a program is known to be unable to use."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from launcher.errors import command_hint
from launcher.events import Alert
from launcher.providers.ec2 import recipe
from launcher.providers.ec2.catalog import InstanceType
from launcher.providers.ec2.images import Image
from launcher.providers.ec2.settings import RecipeSettings
from launcher.types import Framework, GpuSupport, Slot

TURING, AMPERE, HOPPER = 7.5, 8.0, 9.0
COMPUTE_CAPABILITIES = {
    "K80": 3.7,
    "M60": 5.2,
    "V100": 7.0,
    "T4g?": 7.5,
    "A100": 8.0,
    "A10G": 8.6,
    "L4|L40S": 8.9,
    "H[12]00": 9.0,
    "G?B200": 10.0,
    "G?B300": 10.3,
    "RTX PRO .*": 12.0,
}
"""By the name that EC2 gives a GPU. One that is missing here is newer than all of these."""
OTHER_TYPE = "Choose another --worker_type, such as g6.xlarge or p5.48xlarge"


class KnownImage(NamedTuple):
    """What the launcher knows of an image. Of a user's own, that is nothing."""

    has_default_driver: bool = False
    version: str | None = None
    is_for_cpus: bool = False
    framework: Framework = "TensorFlow"

    @classmethod
    def of_recipe(cls, settings: RecipeSettings, framework: Framework = "TensorFlow") -> "KnownImage":
        return cls(not settings.base_ami, recipe.version(settings, framework), framework=framework)

    @classmethod
    def of_ami(cls, image: Image) -> "KnownImage":
        """Go by the tags of an image that the user has named. One with its own recipe may hold anything."""
        if not image.has_default_recipe:
            return cls()
        return cls(image.accelerator == "nvidia", image.version, image.accelerator == "cpu", image.framework)


def problems(worker: InstanceType, image: KnownImage, slots: Sequence[Slot], device: str | None) -> Iterator[str]:
    """Yield the reasons why these slots would fail on this image and worker, or leave its accelerators unused."""
    framework = next((slot.framework for slot in slots if slot.uses_image_framework), None)
    if framework and image.version and image.framework != framework:
        yield (
            f"The nodes' image was built with {image.framework}, but this job needs {framework}.\n"
            f"Start another --run without AMI, or with one from: {_build_hint(framework)}"
        )
        return
    if worker.has_other_accelerators and not device and framework:
        yield (
            f"{framework} cannot use the accelerators of {worker.name}. {OTHER_TYPE}, "
            "or train on its CPU with --device=cpu."
        )
    on_gpus = [slot for slot in slots if slot.gpus]
    if not on_gpus or worker.accelerator != "nvidia":
        return
    uses_image = any(slot.uses_image_framework for slot in on_gpus)
    if problem := image_problem(worker, image) if uses_image else _driver_problem(worker, image):
        remedy = f"{OTHER_TYPE}, or give an AMI of your own that supports it."
        if image.is_for_cpus:
            remedy = f"Leave out AMI, or build one for GPUs: {_build_hint(image.framework)}"
        yield f"{problem}\n{remedy}"
    for support in {slot.gpu_support for slot in on_gpus}:
        if support and (problem := _outside_range(worker, support)):
            yield f"{problem}\n{support.remedy}"


def remarks(worker: InstanceType, image: KnownImage, slots: Sequence[Slot]) -> Iterator[Alert]:
    """Warn for a user's command, which may bring a framework of its own."""
    # PyTorch is chosen only by a workload that needs it, and `problems` has judged that.
    is_command = any(slot.gpus and slot.may_listen and slot.framework == "TensorFlow" for slot in slots)
    if is_command and (problem := image_problem(worker, image)):
        yield Alert(f"{problem} Your command needs a framework of its own that can.")


def image_problem(worker: InstanceType, image: KnownImage) -> str | None:
    """Return why the image's framework cannot train on the worker's NVIDIA GPUs, if that is known."""
    if worker.accelerator != "nvidia":
        return None
    return _driver_problem(worker, image) or _framework_problem(worker, image)


def _build_hint(framework: Framework) -> str:
    return command_hint("ami", "build", *recipe.build_flags(framework))


def _driver_problem(worker: InstanceType, image: KnownImage) -> str | None:
    if not image.has_default_driver:
        return None
    if worker.has_fractional_gpu:
        return f"{worker.name} has a fraction of a GPU, and the launcher's image lacks the GRID driver for that."
    if _compute_capability(worker) < TURING:
        return f"The {worker.gpu_name} of {worker.name} is too old for the driver in the launcher's image."
    return None


def _framework_problem(worker: InstanceType, image: KnownImage) -> str | None:
    if not image.version:
        return None
    if image.is_for_cpus:
        return f"The image was built for CPUs, so its {image.framework} cannot use the GPUs of {worker.name}."
    if image.framework == "PyTorch":  # CUDA 13 begins with Turing, and the wheel for Arm with Ampere.
        oldest = AMPERE if worker.architecture == "arm64" else TURING
        return _outside_range(worker, GpuSupport(f"PyTorch {image.version}", oldest, math.inf, ""))
    if worker.architecture == "arm64":
        return f"TensorFlow's package for Arm has no CUDA, so it cannot use the GPUs of {worker.name}."
    version, pinned = _numbers(image.version), _numbers(recipe.version(RecipeSettings()))
    if version > pinned:
        return None
    oldest = TURING if version == pinned else 0  # The limit is that of the pinned cuDNN.
    return _outside_range(worker, GpuSupport(f"TensorFlow {image.version}", oldest, HOPPER, ""))


def _outside_range(worker: InstanceType, support: GpuSupport) -> str | None:
    capability = _compute_capability(worker)
    if support.oldest <= capability <= support.newest:
        return None
    age = "old" if capability < support.oldest else "new"
    return f"{support.program} cannot run on the {worker.gpu_name} of {worker.name}, which is too {age} for it."


def _compute_capability(worker: InstanceType) -> float:
    matching = (value for name, value in COMPUTE_CAPABILITIES.items() if re.fullmatch(name, worker.gpu_name))
    return next(matching, math.inf)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
