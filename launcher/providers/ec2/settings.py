"""The settings of the EC2 provider, and of the image that its nodes boot."""

from dataclasses import dataclass

from launcher.settings.declaration import Pairs, setting
from launcher.settings.groups import AwsSettings


@dataclass(frozen=True)
class Ec2Settings(AwsSettings):
    """EC2"""

    worker_type: str = setting("g4dn.xlarge", "instance type of the workers", common=True)
    ps_type: str = setting("c5.large", "instance type of the parameter servers")
    ami: str | None = setting(
        None, "image to boot; the newest from `ami build`, else a base image that is set up, unless given", env="AMI"
    )
    key_name: str | None = setting(None, "EC2 key pair; one is made unless given", env="KEY_NAME")
    security_group: str | None = setting(
        None, "name or id of a group that admits SSH; one is made unless given", env="SECURITY_GROUP"
    )
    zone: str | None = setting(None, "availability zone; the first with capacity for every type unless given")
    subnet: str | None = setting(None, "subnet id; the zone's default subnet unless given")
    spot: bool = setting(False, "use spot instances, and replace those that AWS takes back")
    placement_group: bool | str = setting(
        False, "put the nodes in a cluster placement group: a new one, or the one named", union_mode="left_to_right"
    )
    capacity_reservation: str | None = setting(None, "id of a capacity reservation or Capacity Block to launch into")
    disk_gb: int | None = setting(None, "size of a new node's root disk; the image's unless given", ge=1, le=65536)
    instance_profile: str | None = setting(None, "name or ARN of an IAM instance profile for the nodes")
    tags: Pairs = setting((), "KEY=VALUE, more tags for new nodes and their disks; repeatable")


@dataclass(frozen=True)
class RecipeSettings:
    """The image, for `ami build` and for a launch without AMI"""

    base_ami: str | None = setting(None, "Ubuntu image to start from; AWS's current one for the type unless given")
    tensorflow_version: str | None = setting(None, "such as 2.19.1; the pinned one unless given")
    benchmarks_repo: str | None = setting(None, "git URL of tensorflow/benchmarks or a fork; GitHub's unless given")
    benchmarks_commit: str | None = setting(None, "commit, tag or branch of it; the pinned commit unless given")
    extra_script: str | None = setting(
        None, "shell script, or a file with one, to run in the new Python environment", path="script"
    )
