"""The images that `ami build` makes, and those that it starts from. Their tags are a stored format."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from launcher.concurrency import poll
from launcher.errors import CloudError, Problems, SettingsError, command_hint
from launcher.providers.ec2 import instances, recipe
from launcher.providers.ec2.api import CONSISTENCY_SECONDS, IMAGE, SNAPSHOT, Aws
from launcher.providers.ec2.catalog import InstanceType
from launcher.providers.ec2.instances import exactly, tags_of
from launcher.providers.ec2.settings import RecipeSettings
from launcher.types import Framework

RECIPE = "launcher:recipe"
BASE = "launcher:base"
ACCELERATOR = "launcher:accelerator"
VERSION_TAGS: dict[Framework, str] = {"TensorFlow": "launcher:tensorflow", "PyTorch": "launcher:torch"}
DEFAULT_RECIPE = "launcher:default_recipe"
CANONICAL = "099720109477"
GPU_BASE_NAME = "Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)"
SETUP_GB = 20
"""Room for the environment, on top of a base image's own disk."""
CREATION_SECONDS = 3 * 3600


@dataclass(frozen=True)
class Image:
    id: str
    name: str
    state: str
    created: str
    architecture: str
    accelerator: str | None
    tensorflow: str | None
    torch: str | None
    owner: str | None
    base: str | None
    recipe: str | None
    has_default_recipe: bool
    """Whether it is known to have been built with no image setting."""
    snapshots: tuple[str, ...]
    size_gb: int

    @property
    def framework(self) -> Framework:
        return "PyTorch" if self.torch else "TensorFlow"

    @property
    def version(self) -> str | None:
        return self.torch or self.tensorflow

    @classmethod
    def of(cls, described: Mapping[str, Any]) -> "Image":
        tags = tags_of(described)
        disks = [device["Ebs"] for device in described.get("BlockDeviceMappings", []) if "Ebs" in device]
        return cls(
            id=described["ImageId"],
            name=described.get("Name", ""),
            state=described["State"],
            created=described.get("CreationDate", ""),
            architecture=described.get("Architecture", ""),
            accelerator=tags.get(ACCELERATOR),
            tensorflow=tags.get(VERSION_TAGS["TensorFlow"]),
            torch=tags.get(VERSION_TAGS["PyTorch"]),
            owner=tags.get(instances.OWNER),
            base=tags.get(BASE),
            recipe=tags.get(RECIPE),
            has_default_recipe=tags.get(DEFAULT_RECIPE) == "true",
            snapshots=tuple(disk["SnapshotId"] for disk in disks if disk.get("SnapshotId")),
            size_gb=sum(disk.get("VolumeSize", 0) for disk in disks),
        )


def describe(aws: Aws, ami: str) -> dict[str, Any]:
    """Return EC2's description of an image that must be available."""
    if not (found := aws.listing("ec2:DescribeImages", ignoring=["InvalidAMIID"], ImageIds=[ami])):
        raise SettingsError(
            f"There is no image {ami} in {aws.region}. Images belong to one region: check AMI and --region."
        )
    if (state := found[0].get("State", "available")) != "available":
        raise SettingsError(f"The image {ami} is {state}, not available. Wait for it, or choose another.")
    return dict(found[0])


def built_images(aws: Aws) -> list[Image]:
    """Return the account's own images, newest first. Anyone can publish an image with our tags."""
    found = aws.listing("ec2:DescribeImages", exactly("tag-key", RECIPE), Owners=["self"])
    return sorted(map(Image.of, found), key=lambda image: (image.created, image.id), reverse=True)


def newest_built(
    aws: Aws, instance_type: InstanceType, settings: RecipeSettings, framework: Framework = "TensorFlow"
) -> Image | None:
    """Return the newest image with exactly these settings. Another may have a colleague's script or base image."""
    digest = recipe.digest(settings, instance_type.accelerator, framework)

    def has_recipe(image: Image) -> bool:
        if image.framework != framework:
            return False
        if settings == RecipeSettings() and image.has_default_recipe:  # Of any version of the setup script.
            return True
        if image.recipe != digest:
            return False
        if settings.base_ami:
            return image.base == settings.base_ami
        # Otherwise its base must be one that `base_image` may have chosen, today or earlier.
        _, owner, name = _base_family(instance_type)
        filters = [{"Name": "name", "Values": [name]}, exactly("image-id", str(image.base))]
        return bool(aws.listing("ec2:DescribeImages", *filters, Owners=[owner], IncludeDeprecated=True))

    wanted = ("available", instance_type.architecture, instance_type.accelerator)
    fitting = (image for image in built_images(aws) if (image.state, image.architecture, image.accelerator) == wanted)
    return next(filter(has_recipe, fitting), None)


def base_image(aws: Aws, instance_type: InstanceType, settings: RecipeSettings) -> str:
    if instance_type.accelerator not in ("cpu", "nvidia"):
        raise SettingsError(
            f"The launcher has no PyTorch and no TensorFlow for the GPUs of {instance_type.name}. Give your own AMI."
        )
    if settings.base_ami:
        return settings.base_ami
    parameter, owner, name = _base_family(instance_type)
    with suppress(CloudError, KeyError):  # It needs a permission of its own, and the name leads there too.
        return str(aws.brief.call("ssm:GetParameter", Name=f"/aws/service/{parameter}/ami-id")["Parameter"]["Value"])
    filters = [{"Name": "name", "Values": [name]}, exactly("state", "available")]
    if found := aws.listing("ec2:DescribeImages", *filters, Owners=[owner]):
        return str(max(found, key=lambda image: image["CreationDate"])["ImageId"])
    raise SettingsError(
        f"{aws.region} has no image named {name}.\n"
        "Name an Ubuntu image with --base_ami or a ready one with AMI, or run on this computer with --provider=local."
    )


def _base_family(instance_type: InstanceType) -> tuple[str, str, str]:
    """Return the SSM parameter, the owner and the name pattern of the bare images for this type."""
    is_arm = instance_type.architecture == "arm64"
    if instance_type.accelerator == "nvidia":
        parameter = f"deeplearning/ami/{instance_type.architecture}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest"
        family = "Deep Learning ARM64" if is_arm else "Deep Learning"
        return parameter, "amazon", f"{family} {GPU_BASE_NAME}*"
    cpu = "arm64" if is_arm else "amd64"
    parameter = f"canonical/ubuntu/server/24.04/stable/current/{cpu}/hvm/ebs-gp3"
    return parameter, CANONICAL, f"ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-{cpu}-server-*"


def await_named(aws: Aws, name: str, *, ready: bool = True) -> Image:
    """Return the image once it is listed and, with `ready`, no longer pending."""

    def find() -> Image | None:
        return next((image for image in built_images(aws) if image.name == name), None)

    def await_listed() -> Image:
        if image := poll(find, CONSISTENCY_SECONDS, aws.interrupt, pause=3):
            return image
        raise CloudError("EC2 does not list it.")

    def finished() -> Image | None:
        image = await_listed()  # A new image may also drop out of a listing again.
        return None if ready and image.state == "pending" else image

    try:
        return poll(finished, CREATION_SECONDS, aws.interrupt, pause=10) or await_listed()
    except CloudError as error:
        raise CloudError(
            f"Lost sight of the image {name}. {error}\n"
            f"EC2 may still finish it, and its snapshot then bills. To look: {command_hint('ami', 'list')}"
        ) from error


def runs_using(aws: Aws, image: Image) -> list[str]:
    nodes = instances.describe(aws, exactly("image-id", image.id))
    return sorted({node.run for node in nodes if node.run and not node.ended})


def delete(aws: Aws, image: Image) -> None:
    """Deregister the image and delete its snapshots, which would go on billing."""
    gone, target = [IMAGE.not_found, "InvalidAMIID.Unavailable"], (IMAGE, [image.id])
    aws.call("ec2:DeregisterImage", doing=f"delete {image.id}", ignoring=gone, target=target, ImageId=image.id)
    # A pending image does not name its snapshots yet, but they have its tags.
    filters = [exactly("tag:Name", image.name), exactly("tag-key", RECIPE)]
    tagged = []
    problems = Problems()
    with problems.noted():
        tagged = aws.listing("ec2:DescribeSnapshots", *filters, OwnerIds=["self"])
    for snapshot in dict.fromkeys([*image.snapshots, *(found["SnapshotId"] for found in tagged)]):
        try:
            aws.call(
                "ec2:DeleteSnapshot",
                doing=f"delete the snapshot {snapshot}",
                retry_on=["InvalidSnapshot.InUse"],
                ignoring=[SNAPSHOT.not_found],
                target=(SNAPSHOT, [snapshot]),
                SnapshotId=snapshot,
            )
        except CloudError as error:
            remedy = f"aws ec2 delete-snapshot --region={aws.region} --snapshot-id={snapshot}"
            problems.append(CloudError(f"{error}\nIt still bills. To delete it: {remedy}"))
    problems.raise_all()
