"""The settings of the EC2 provider, and of the image that its nodes boot."""

from dataclasses import dataclass

from launcher.settings.declaration import Pairs, setting
from launcher.settings.groups import AwsSettings


@dataclass(frozen=True)
class Ec2Settings(AwsSettings):
    """EC2"""

    worker_type: str = setting(
        "g4dn.xlarge", "instance type of the workers, or A,B to try them in order", common=True, alternatives=True
    )
    ps_type: str = setting("c5.large", "instance type of the parameter servers")
    ami: str | None = setting(
        None, "AMI to boot", "the newest from `ami build`, else a base image that is set up at launch", env="AMI"
    )
    key_name: str | None = setting(None, "EC2 key pair", "the launcher creates one", env="KEY_NAME")
    security_group: tuple[str, ...] = setting(
        (),
        "comma-separated names or ids of security groups, one of which allows SSH; repeatable",
        "the launcher creates one",
        env="SECURITY_GROUP",
        commas=True,
    )
    zone: str | None = setting(None, "availability zone", "the first with capacity for every instance type")
    subnet: str | None = setting(None, "subnet id", "the zone's default subnet")
    spot: bool = setting(False, "use spot instances, and replace those that AWS reclaims")
    efa: bool | None = setting(
        None,
        "give new workers every EFA interface of their type",
        "if several workers run a command or the torch workload",
    )
    placement_group: bool | str | None = setting(
        None,
        "use a cluster placement group: a new one, or the one named",
        "a new one for workers with EFA",
        union_mode="left_to_right",
    )
    capacity_reservation: str | None = setting(None, "id of a capacity reservation or Capacity Block to launch into")
    disk_gb: int | None = setting(None, "size of a new node's root volume in GB", "the AMI's", ge=1, le=65536)
    instance_profile: str | None = setting(None, "name or ARN of an IAM instance profile for the nodes")
    tags: Pairs = setting((), "KEY=VALUE, an extra tag for new nodes and their volumes; repeatable")


@dataclass(frozen=True)
class RecipeSettings:
    """Building an image, with `ami build` or a launch without an AMI"""

    base_ami: str | None = setting(None, "Ubuntu AMI to start from", "AWS's current one for the instance type")
    tensorflow_version: str | None = setting(None, "TensorFlow to install, such as 2.19.1", "the pinned version")
    benchmarks_repo: str | None = setting(None, "git URL of tensorflow/benchmarks or a fork", "GitHub's")
    benchmarks_commit: str | None = setting(None, "commit, tag or branch of benchmarks_repo", "the pinned commit")
    extra_script: str | None = setting(
        None, "shell command or script file to run in the new Python environment", path="script"
    )
