"""Instances of the simulated EC2 as a user's own machines, which the launcher did not start."""

import os
import shutil
import socket
from dataclasses import dataclass
from pathlib import Path

from tests.helpers import eventually

GROUP = "workstations"


@dataclass
class Workstation:
    id: str
    user: str
    address: str
    port: int
    private_address: str
    folder: Path

    def __str__(self):
        return f"{self.user}@{self.address}:{self.port}"

    @property
    def home(self):
        return self.folder / "home"

    @property
    def known_as(self):
        return self.address if self.port == 22 else f"[{self.address}]:{self.port}"

    @property
    def host_key(self):
        return (self.folder / "host_key.pub").read_text()

    def node_folders(self):
        return list(self.home.glob(".launcher-node/v1/*"))

    def install(self, **programs):
        """Put stand-in programs, and no others, on the PATH of its logins. bash reads .bashrc under sshd."""
        folder = self.home / "stand-ins"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for name, text in programs.items():
            (path := folder / name.replace("_", "-")).write_text(f"#!/bin/sh\n{text}\n")
            path.chmod(0o755)
        (self.home / ".bashrc").write_text("PATH=$HOME/stand-ins:$PATH\n")

    def answers(self):
        with socket.socket() as probe:
            probe.settimeout(1)
            is_up = probe.connect_ex((self.address, self.port)) == 0
        return is_up and (self.folder / "authorized_keys").read_text().strip()


def start_workstations(ec2, monkeypatch, count, group_name=GROUP):
    """The user has logged in to each before, with the key ~/.ssh/id_ed25519."""
    port = int(ec2.environment.get("LAUNCHER_SSH_PORT", 22))
    user = ec2.environment.get("LAUNCHER_SSH_USER", "ubuntu")
    if not ec2.client.describe_security_groups(Filters=[{"Name": "group-name", "Values": [GROUP]}])["SecurityGroups"]:
        group = ec2.client.create_security_group(GroupName=GROUP, Description=GROUP)["GroupId"]
        ssh = {"IpProtocol": "tcp", "FromPort": port, "ToPort": port, "IpRanges": [{"CidrIp": "0.0.0.0/0"}]}
        peers = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
        ec2.client.authorize_security_group_ingress(GroupId=group, IpPermissions=[ssh, peers])
    ec2.client.run_instances(
        ImageId=ec2.environment["AMI"],
        InstanceType="c5.large",
        KeyName="simulated",
        SecurityGroups=[group_name],
        MinCount=count,
        MaxCount=count,
    )
    eventually(lambda: len(ec2.instances("running")) == count)
    machines = [
        Workstation(name, user, found["PublicIpAddress"], port, found["PrivateIpAddress"], ec2.folder / name)
        for found in ec2.instances()
        if (name := found["InstanceId"])
    ]
    eventually(lambda: all(host.answers() for host in machines))
    for name in ec2.environment.keys() & os.environ.keys() - {"AWS_ENDPOINT_URL", "LAUNCHER_ADDRESS_SERVICE"}:
        monkeypatch.delenv(name)
    folder = Path.home() / ".ssh"
    folder.mkdir()
    shutil.copy(ec2.folder / "key", folder / "id_ed25519")
    (folder / "known_hosts").write_text("".join(f"{host.known_as} {host.host_key}\n" for host in machines))
    return machines
