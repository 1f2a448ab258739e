"""Which of a run's nodes a job can use, and which it lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from launcher.errors import SettingsError, command_hint
from launcher.providers.ec2.catalog import type_name
from launcher.providers.ec2.instances import Instance
from launcher.providers.ec2.settings import Ec2Settings
from launcher.types import Node, plural, split_name


@dataclass(frozen=True)
class NodeDiff:
    reused: list[Instance]
    spare: list[Instance]
    missing: list[str]

    @classmethod
    def of(cls, nodes: Sequence[Node], names: Sequence[str]) -> "NodeDiff":
        existing = [Instance.of(node) for node in nodes]
        by_name = {node.name: node for node in reversed(existing)}  # Of two with one rank, the first keeps it.
        reused = [by_name[name] for name in names if name in by_name]
        used = {node.id for node in reused}
        spare = [node for node in existing if node.id not in used]
        return cls(reused, spare, [name for name in names if name not in by_name])

    @property
    def existing(self) -> list[Instance]:
        return [*self.reused, *self.spare]

    @property
    def template(self) -> Instance | None:
        """Return the node from which new ones copy all that the settings leave open."""
        return next(iter(self.existing), None)

    def has_same_nodes(self, other: "NodeDiff") -> bool:
        return {node.id for node in self.existing} == {node.id for node in other.existing}

    def check_reusable(self, settings: Ec2Settings) -> None:
        """Refuse settings that contradict the nodes that exist."""
        differences = {difference for node in self.existing for difference in _differences(node, settings)}
        if differences:
            run = self.existing[0].run
            raise SettingsError(
                f"Run {run} exists with {'; '.join(sorted(differences))}. Its {plural(len(self.existing), 'node')} "
                "stay as they are, and running ones bill.\n"
                f"Pick another name with --run, or end it: {command_hint('terminate', f'--run={run}')}"
            )


def _differences(node: Instance, settings: Ec2Settings) -> Iterator[str]:
    markets = {True: "spot", False: "on-demand"}
    for what, actual, wanted in [
        (f"the {split_name(node.name)[0]} type", node.type, type_name(settings, node.name)),
        ("the image", node.image, settings.ami),
        ("the key pair", node.key_name, settings.key_name),
        ("the zone", node.zone, settings.zone),
        ("the subnet", node.subnet, settings.subnet),
        ("the market", markets[node.spot], markets[settings.spot]),
        ("the placement group", node.placement_group, settings.placement_group),
        ("the instance profile", _profile_name(node.instance_profile), _profile_name(settings.instance_profile)),
    ]:
        if wanted and actual != wanted and not (actual and wanted is True):
            yield f"{what} {actual or 'none'}, not {'one of its own' if wanted is True else wanted}"


def _profile_name(name_or_arn: str | None) -> str | None:
    return name_or_arn and name_or_arn.rpartition("/")[2]
