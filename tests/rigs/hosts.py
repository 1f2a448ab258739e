"""The machines behind the simulated EC2: one real OpenSSH server for each instance.

As root each gets its own network, mounts and process table, and the user `ubuntu`. Otherwise all share this
machine and its user, and differ in loopback address and home folder.
"""

import os
import pwd
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.helpers import kill_at_once

UBUNTU_UID = 54321
OUTSIDE = "outside"
"""If the rig's folder has a folder of this name, all hosts see it under the same path. It is on no host's disk."""
SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin:/sbin:{sys.prefix}/openssh/usr/sbin")
SHELLS = Path(sys.prefix) / "shells"
"""Where scripts/test unpacks other login shells."""


def write_key(path):
    """Make an Ed25519 key file, and return its public half."""
    key = Ed25519PrivateKey.generate()
    path.touch(0o600)
    path.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
    )
    return key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)


def ip(*commands, inside=None):
    enter = ["nsenter", f"--net=/proc/{inside}/ns/net"] if inside else []
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Network:
    def __init__(self, own_namespaces):
        self.own_namespaces = own_namespaces
        self.port = 22 if own_namespaces else 2222
        self.user = "ubuntu" if own_namespaces else pwd.getpwuid(os.getuid()).pw_name
        self.gateway = "172.31.0.1" if own_namespaces else "127.0.0.1"
        self.aws_url = None
        self._numbers = count(4)
        # On loopback, several rigs at once keep apart by process id.
        self._prefixes = ("172.31", "198.18") if own_namespaces else (f"127.{20 + os.getpid() % 200}",) * 2
        if own_namespaces:
            ip(
                "link add br0 address 02:00:00:00:00:01 type bridge",
                "address add 172.31.0.1/16 dev br0",
                "address add 198.18.0.1/16 dev br0",
                "address add 198.18.0.2/16 dev br0",
                "link set br0 up",
            )

    def close(self):
        if self.own_namespaces:
            ip("link delete br0")

    def move_caller(self, number):
        """Give the launcher's computer the first or the second of its public addresses."""
        self.caller = f"198.18.0.{number}" if self.own_namespaces else f"127.0.0.{number}"
        if self.own_namespaces:
            ip(f"route replace 198.18.0.0/16 dev br0 src {self.caller}")

    def new_address(self, *, public):
        high, low = divmod(next(self._numbers), 250)
        return f"{self._prefixes[public]}.{high}.{low + 2}"


class Host:
    """Its folder is its disk, which outlives a stop."""

    def __init__(
        self,
        network,
        folder,
        *,
        private,
        public,
        public_key,
        image,
        has_role,
        ssh_sources,
        admits_peers,
        boot,
        user_data,
    ):
        self.folder = folder
        self._network = network
        self._link = f"v{folder.name[-14:]}"
        self._ssh_sources = set()
        self._admits_peers = admits_peers
        if not folder.exists():
            self._make_disk(image, public_key, boot.get("login_shell", "/bin/bash"))
        (folder / "shut_down").unlink(missing_ok=True)
        (folder / "user_data").write_text(user_data)
        (folder / "sshd_config").write_text(boot.get("sshd_config", "") + self._sshd_config(private, public, has_role))
        # Python's folders stay in view, although they may lie in a home, in /tmp or behind a closed folder.
        keep = {Path(path).resolve() for path in (sys.prefix, sys.base_prefix)} - {Path("/usr"), Path("/usr/local")}
        keep.update(folder.parent.glob(OUTSIDE))
        closed = [parent for path in keep for parent in path.parents if not parent.stat().st_mode & 0o001]
        hide = {Path("/home"), Path("/root"), Path("/tmp"), *closed}
        variables = {
            "PATH": f"{os.defpath}:/usr/sbin:/sbin",
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            "own_namespaces": "yes" if network.own_namespaces else "",
            "hide": " ".join(str(path) for path in hide if hide.isdisjoint(path.parents)),
            "name": folder.name,
            "folder": folder,
            "private": private,
            "public": public,
            "port": network.port,
            "sshd": SSHD,
            "python": sys.executable,
            **{f"{stage}_seconds": boot.get(stage, 0) for stage in ("refuse", "banner", "reject")},
        }
        command = ["sh", Path(__file__).with_name("host.sh"), *keep]
        if network.own_namespaces:
            command[:0] = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._process = psutil.Popen(
            command,
            env={name: str(value) for name, value in variables.items()},
            cwd="/",
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        if network.own_namespaces:
            assert (said := self._process.stdout.readline()) == b"namespaces exist\n", said
            mac = (b"\2\0" + socket.inet_aton(private)).hex(":")  # The same after a restart: peers remember it.
            ip(
                f"link add {self._link} type veth peer name eth0 address {mac} netns {self._process.pid}",
            )
            if mbit := boot.get("receives_mbit"):
                limit = f"tbf rate {mbit}mbit burst 16k latency 400ms".split()
                subprocess.run(["tc", "qdisc", "add", "dev", self._link, "root", *limit], check=True)
            self.set_link(up=True)
            rules = ["priority 200 ipproto tcp sport 22 blackhole", *boot.get("ip_rules", [])]
            ip(*(f"rule add {rule}" for rule in rules), inside=self._process.pid)
            self.admit_ssh(ssh_sources)
            self._process.stdin.write(b"\n")

    def set_link(self, up):
        """A link that is down loses packets in silence."""
        if not up:
            ip(f"link set {self._link} nomaster")
            return
        ip(
            f"link set {self._link} master br0 up",
            # An isolated port reaches only the bridge itself, which is where the launcher is.
            f"link set {self._link} type bridge_slave isolated {'off' if self._admits_peers else 'on'}",
            "neighbour flush dev br0",
        )

    def admit_ssh(self, sources):
        """Other addresses get no answer, as from a security group."""
        if self._network.own_namespaces and sources != self._ssh_sources:
            changes = {"add": sources - self._ssh_sources, "delete": self._ssh_sources - sources}
            rules = [f"rule {verb} priority 100 to {cidr} table main" for verb in changes for cidr in changes[verb]]
            ip(*rules, inside=self._process.pid)
            self._ssh_sources = sources

    def has_shut_down(self):
        return (self.folder / "shut_down").exists()

    def processes(self):
        found = set(self._process.children(recursive=True))
        if not self._network.own_namespaces:  # Detached tasks have left the family.
            home = str(self.folder / "home")
            for process in psutil.process_iter(["environ"]):
                if (process.info["environ"] or {}).get("HOME") == home:
                    found.add(process)
        return found

    def drop_connections(self):
        """End the SSH sessions, and leave the listener and all else alone."""
        parents = {}
        for process in self.processes():
            with suppress(psutil.Error):
                if process.name().startswith("sshd"):
                    parents[process] = process.ppid()
        # All are chosen before any is killed, because that gives its children another parent.
        servers = {process.pid for process in parents}
        kill_at_once([process for process, parent in parents.items() if parent in servers])

    def power_off(self, *, in_haste=False):
        """Haste leaves it to the namespaces to end the processes. Finding them takes long among hundreds of hosts."""
        if not (in_haste and self._network.own_namespaces):
            # Sessions first: once the machine's network has gone, their peers would hear nothing.
            self.drop_connections()
            kill_at_once(self.processes())
        os.killpg(self._process.pid, signal.SIGKILL)
        for line in self._process.communicate()[0].decode().splitlines():
            if not line.startswith("unshare:"):  # It complains when its child is killed.
                print(f"{self.folder.name}: {line}", file=sys.stderr)
        if self._network.own_namespaces:  # The kernel frees it later, but a restart needs the name now.
            subprocess.run(["ip", "link", "delete", self._link], capture_output=True)

    def _make_disk(self, image, public_key, login_shell):
        home = self.folder / "home"
        shutil.copytree(image, home, symlinks=True)
        (self.folder / "host_key.pub").write_bytes(write_key(self.folder / "host_key"))
        (self.folder / "key_pair.pub").write_text(f"{public_key}\n")
        # What cloud-init leaves on a disk, and an image must not keep. This sshd reads none of it.
        identity = {"home/.ssh/authorized_keys": public_key, "etc/ssh/ssh_host_key": "key", "etc/machine-id": "id"}
        # No real sudo or cloud-init is ever reached. This sudo gives no rights, and on a shared machine does nothing.
        programs = {"sudo": 'shift; exec "$@"' if self._network.own_namespaces else ":", "cloud-init": ":"}
        # Nor is this machine's kernel log. A node has one that can be read once it has the file kernel.log.
        programs.update(journalctl=":", dmesg='exec cat "$HOME/kernel.log"')
        programs["sshd"] = f'exec {shlex.join([SSHD, *(f"-o{line}" for line in _helper_paths())])} "$@"'
        for name, text in {**identity, **{f"bin/{name}": f"#!/bin/sh\n{programs[name]}" for name in programs}}.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (self.folder / name).open("a") as file:
                print(text, file=file)
            (self.folder / name).chmod(0o755)
        if self._network.own_namespaces:
            users = [
                line
                for line in Path("/etc/passwd").read_text().splitlines()
                if line.split(":")[0] not in ("ubuntu", "sshd")
            ]
            users += [
                f"ubuntu:*:{UBUNTU_UID}:{UBUNTU_UID}::/home/ubuntu:{login_shell}",
                "sshd:*:54322:54322::/run/sshd:/bin/false",
            ]
            (self.folder / "passwd").write_text("\n".join(users) + "\n")
            for path in [home, *home.rglob("*"), *(self.folder / "etc").rglob("*")]:
                os.lchown(path, UBUNTU_UID, UBUNTU_UID)

    def _sshd_config(self, private, public, has_role):
        own = self._network.own_namespaces
        folder = "/run/host" if own else self.folder
        env = f'"PATH={folder}/bin:{Path(sys.executable).parent}:{os.defpath}" NO_GCE_CHECK=true'
        env += f" AWS_EC2_METADATA_DISABLED=true AWS_ENDPOINT_URL={self._network.aws_url}"
        if "RIG_LEAN_IMPORTS" in os.environ:
            env += " RIG_LEAN_IMPORTS=1"
        if has_role:  # In place of the metadata service.
            env += " AWS_ACCESS_KEY_ID=node AWS_SECRET_ACCESS_KEY=testing"
        # Some builds of Python need it, and so does an unpacked fish.
        if libraries := [*filter(None, [os.environ.get("LD_LIBRARY_PATH")]), *map(str, SHELLS.glob("usr/lib/*-gnu"))]:
            env += f' "LD_LIBRARY_PATH={":".join(libraries)}"'
        lines = [
            f"ListenAddress {private}:{self._network.port}",
            f"ListenAddress {public}:{self._network.port}",
            f'HostKey "{folder}/host_key"',
            f'AuthorizedKeysFile "{folder}/authorized_keys"',
            "PidFile none",
            "UsePAM no",
            "StrictModes no",
            "UseDNS no",
            "PermitUserRC no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
            f"SetEnv {env}" if own else f'SetEnv {env} "HOME={folder}/home"',
            "Subsystem sftp internal-sftp" if own else 'ForceCommand cd "$HOME" && eval "$SSH_ORIGINAL_COMMAND"',
        ]
        return "\n".join([*lines, *_helper_paths()]) + "\n"


def _helper_paths():
    """Return the options that an unpacked OpenSSH 9.8 or newer needs."""
    helpers = Path(sys.prefix).glob("openssh/usr/lib/openssh/sshd-*")
    return [f'Sshd{helper.name.removeprefix("sshd-").title()}Path "{helper}"' for helper in helpers]
