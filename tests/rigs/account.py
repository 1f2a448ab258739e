"""The state of the simulated account: moto's back end, the time that real EC2 takes, and the hosts."""

import os
import time

os.environ.update(
    MOTO_ENABLE_AMI_VALIDATION="true",
    MOTO_ENABLE_KEYPAIR_VALIDATION="true",
    MOTO_EC2_ENABLE_INSTANCE_TYPE_VALIDATION="true",
    MOTO_EC2_LOAD_DEFAULT_AMIS="false",
)

from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends, elastic_network_interfaces, subnets

from tests.rigs.hosts import Host

DEFAULTS = {"pending_seconds": 0.2, "shutdown_seconds": 0.2, "stale_seconds": 0, "boot": {}, "faults": []}
STATE_CODES = {"pending": 0, "running": 16, "shutting-down": 32, "terminated": 48, "stopping": 64, "stopped": 80}


class Account:
    """Its public methods are also the rig's remote controls. One thread at a time."""

    def __init__(self, network, folder):
        self.network = network
        self.folder = folder
        self.hosts = {}
        self.calls = []
        self.answers = {}
        self.config = {}
        self._visible_from = {}
        self._settled = {}
        self._transitions = {}
        self.reset()
        elastic_network_interfaces.random_public_ip = lambda: network.new_address(public=True)
        subnets.Subnet.get_available_subnet_ip = lambda *_, **__: network.new_address(public=False)

    @property
    def backends(self):
        return list(ec2_backends[DEFAULT_ACCOUNT_ID].values())

    @property
    def instances(self):
        return [each for backend in self.backends for each in backend.all_instances()]

    def configure(self, **changes):
        self.config.update(changes)

    def reset(self):
        """Back to an account with no instances, and none of the groups that launches made."""
        for host in self.hosts.values():
            host.power_off()
        for backend in self.backends:
            backend.reservations.clear()
            for groups in backend.groups.values():
                for group in [each for each in groups.values() if each.name.startswith("launcher-")]:
                    del groups[group.id]
        for state in (self.hosts, self.calls, self.answers, self._transitions):
            state.clear()
        self.config = {**DEFAULTS, "image": str(self.folder / "image")}

    def list_calls(self):
        return self.calls

    def drop_connections(self, instance):
        self.hosts[instance].drop_connections()

    def is_new(self, resource):
        """Whether an eventually consistent EC2 would still deny that it exists."""
        now = time.monotonic()
        return now < self._visible_from.setdefault(resource, now + self.config["stale_seconds"])

    def advance(self):
        """moto changes states at once. Put the time back in between, and make the hosts follow."""
        now = time.monotonic()
        for instance in self.instances:
            goal, due = self._transitions.get(instance.id, (None, 0))
            if instance.state in ("running", "stopped", "terminated") and instance.state != self._settled.get(
                instance.id
            ):
                between = {"running": "pending", "stopped": "stopping", "terminated": "shutting-down"}[instance.state]
                delay = self.config["pending_seconds" if between == "pending" else "shutdown_seconds"]
                self._transitions[instance.id] = (instance.state, now + delay)
                self._set_state(instance, between)
                instance.nics[0].public_ip = None
                if host := self.hosts.pop(instance.id, None):
                    host.power_off()
            elif goal and now >= due:
                del self._transitions[instance.id]
                self._set_state(instance, goal)
                if goal == "running":
                    instance.nics[0].check_auto_public_ip()
                    self._boot(instance)

    def _set_state(self, instance, name):
        instance._state.name, instance._state.code = name, STATE_CODES[name]
        self._settled[instance.id] = name

    def _boot(self, instance):
        rules = [(group, rule) for group in instance.security_groups for rule in group.ingress_rules]
        pair = instance.ec2_backend.key_pairs.get(instance.key_name)

        def covers(rule, port):
            return rule.ip_protocol == "-1" or (rule.ip_protocol == "tcp" and rule.from_port <= port <= rule.to_port)

        self.hosts[instance.id] = Host(
            self.network,
            self.folder / instance.id,
            private=instance.private_ip,
            public=instance.public_ip or self.network.new_address(public=True),
            public_key=pair.public_key if pair else "",
            image=self.config["image"],
            admits_ssh=any(rule.ip_range and covers(rule, self.network.port) for _, rule in rules),
            admits_peers=any(
                rule.source_group.get("GroupId") == group.id and covers(rule, 20000) for group, rule in rules
            ),
            boot=self.config["boot"],
        )
