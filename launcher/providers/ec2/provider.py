"""The Provider for EC2."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.core import Node, Slot
from launcher.errors import CloudError
from launcher.events import Listener, Note
from launcher.providers.base import Provider, node_names
from launcher.providers.ec2 import api, ending, groups, instances, site
from launcher.providers.ec2.api import explained
from launcher.providers.ec2.instances import exactly
from launcher.providers.ec2.starting import Starter, lost
from launcher.remote.keys import find_identity, host_key_path
from launcher.remote.ssh import Login, SshShell
from launcher.settings.groups import AccessSettings, Ec2Settings, RunSettings
from launcher.waiting import Interrupt

RECHECK_SECONDS = 3
SILENT_WAIT_SECONDS = 30


class Ec2Provider(Provider):
    name = "ec2"

    def __init__(
        self,
        run: RunSettings,
        report: Listener,
        interrupt: Interrupt,
        *,
        settings: Ec2Settings,
        access: AccessSettings,
        timeout: float,
    ) -> None:
        super().__init__(run, report, interrupt)
        self._settings = settings
        self._access = access
        self._timeout = timeout
        self._logins: dict[str | None, Login] = {}
        self._lock = threading.Lock()
        self._told_of_wait = False
        self._recent: dict[str, Node] = {}
        self._recent_time = -float(RECHECK_SECONDS)

    @property
    def where(self) -> str:
        return f"in {self._client.meta.region_name}"

    def place(self) -> dict[str, Any]:
        access = self._access
        # Keys in the environment beat AWS_PROFILE, but would lose to it if it were saved as `profile`.
        ambient_profile = None if os.environ.get("AWS_ACCESS_KEY_ID") else os.environ.get("AWS_PROFILE")
        return {
            "provider": self.name,
            "owner": self.run.owner,
            "region": self._client.meta.region_name,
            "profile": self._settings.profile or ambient_profile,
            "ssh_key_path": access.ssh_key_path and str(Path(access.ssh_key_path).expanduser().absolute()),
            "ssh_user": access.ssh_user,
            "ssh_port": access.ssh_port,
        }

    def gpus_per_worker(self) -> int:
        client = self._client  # Missing credentials are the first thing to hear about.
        site.check_required(self._settings)
        with explained("look up the instance type"):
            return site.count_gpus(client, self._settings.worker_type)

    def plan(self, slots: Sequence[Slot]) -> list[Node]:
        settings = self._settings
        self._names = node_names(slots)
        existing = self.own_nodes()
        site.check_reusable(settings, existing)
        # Of two nodes with one rank, the older keeps it.
        by_name = {node.name: node for node in reversed(existing)}
        self._reused = [by_name[name] for name in self._names if name in by_name]
        self._missing = [name for name in self._names if name not in by_name]
        self._login(settings.key_name)
        if self._missing:
            with explained("check the launch"):
                site.check_image(self._client, str(settings.ami))
                types = {site.instance_type(settings, name) for name in self._missing}
                self._site = site.find_site(self._client, settings, types, existing)
        return self._reused

    def acquire(self) -> list[Node]:
        created = self._starter.create(self._site, self._missing) if self._missing else []
        running = self._starter.await_running([*self._reused, *created], self._timeout)
        return sorted(running, key=lambda node: self._names.index(node.name))

    def created(self) -> list[Node]:
        return self._starter.created()

    def nodes(self, *, run: str | None = None, key_name: str | None = None) -> list[Node]:
        filters = [exactly("instance-state-name", "pending", "running", "stopping", "stopped")]
        if run:
            filters.append(exactly(f"tag:{instances.RUN}", run))
        filters.append(exactly("key-name", key_name) if key_name else exactly("tag-key", instances.RUN))
        with explained("list instances"):
            found = instances.describe(self._client, *filters)
        return [node for node in found if run in (None, node.run) and key_name in (None, node.key_name)]

    def release(self, nodes: Sequence[Node]) -> None:
        if nodes:
            ending.terminate(self._client, nodes, self.report)
        for node in nodes:
            host_key_path(node.id).unlink(missing_ok=True)

    def tidy(self, *, run: str | None, key_name: str | None, owner: str | None) -> list[str]:
        wanted = {instances.RUN: run, instances.KEY_NAME: key_name, instances.OWNER: owner}
        in_use = {(node.run, node.owner) for node in self.nodes(run=run)}
        removed = []
        with explained("remove the run's security group"):
            for group, tags in groups.own_groups(self._client, run).items():
                matches = all(value in (None, tags.get(key)) for key, value in wanted.items())
                if matches and (tags.get(instances.RUN), tags.get(instances.OWNER)) not in in_use:
                    groups.delete_group(self._client, group)
                    removed.append(f"the security group {group}")
        return removed

    def shell(self, node: Node) -> SshShell:
        with self._lock:
            self._recent.setdefault(node.id, node)
        return SshShell(node, self._login(node.key_name), self.interrupt, self._on_failed_try)

    @cached_property
    def _client(self) -> Any:
        return api.connect(self._settings)

    @cached_property
    def _starter(self) -> Starter:
        return Starter(self._client, self.run, self._settings, self.report, self.interrupt)

    def _login(self, key_name: str | None) -> Login:
        if key_name not in self._logins:
            public = None
            with suppress(CloudError), explained("look up the key pair"):  # Only a check: SSH will tell too.
                public = site.public_key(self._client, str(key_name))
            identity = find_identity(self._access, key_name, public)
            self._logins[key_name] = Login(self._access.ssh_user, self._access.ssh_port, identity, self._timeout)
        return self._logins[key_name]

    def _on_failed_try(self, node: Node, seconds: float, error: str) -> None:
        with self._lock:
            if seconds > SILENT_WAIT_SECONDS and not self._told_of_wait:
                self._told_of_wait = True
                self.report(Note(f"Still trying SSH to {node.name}, for up to {self._timeout:g} s: {error}"))
            # One listing answers for all the nodes that are out of reach at the same time.
            if time.monotonic() - self._recent_time > RECHECK_SECONDS:
                # When our own network is down, EC2 is out of reach too, and that says nothing about the node.
                with suppress(CloudError), explained("list instances"):
                    self._recent.update(instances.describe_ids(self._client, list(self._recent)))
                self._recent_time = time.monotonic()
            if not (latest := self._recent[node.id]).bills:
                raise lost(latest)
