"""Which of a run's nodes a job can use, and which it lacks."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.errors import SettingsError, command_hint
from launcher.providers.ec2.catalog import type_name
from launcher.providers.ec2.settings import Ec2Settings
from launcher.types import Node, plural, split_name


@dataclass(frozen=True)
class NodeDiff:
    reused: list[Node]
    spare: list[Node]
    missing: list[str]

    @classmethod
    def of(cls, existing: Sequence[Node], names: Sequence[str]) -> "NodeDiff":
        by_name = {node.name: node for node in reversed(existing)}  # Of two with one rank, the first keeps it.
        reused = [by_name[name] for name in names if name in by_name]
        used = {node.id for node in reused}
        spare = [node for node in existing if node.id not in used]
        return cls(reused, spare, [name for name in names if name not in by_name])

    @property
    def existing(self) -> list[Node]:
        return [*self.reused, *self.spare]

    @property
    def model(self) -> Node | None:
        """A node that new ones take after, in all that the settings leave open."""
        return next(iter(self.existing), None)

    def has_same_nodes(self, other: "NodeDiff") -> bool:
        return {node.id for node in self.existing} == {node.id for node in other.existing}

    def check_reusable(self, settings: Ec2Settings) -> None:
        markets = {True: "spot", False: "on-demand"}
        differences = {
            f"{what} {has or 'none'}, not {'one of its own' if wanted is True else wanted}"
            for node in self.existing
            for what, has, wanted in [
                (f"the {split_name(node.name)[0]} type", node.type, type_name(settings, node.name)),
                ("the image", node.image, settings.ami),
                ("the key pair", node.key_name, settings.key_name),
                ("the zone", node.zone, settings.zone),
                ("the subnet", node.subnet, settings.subnet),
                ("the market", markets[node.spot], markets[settings.spot]),
                ("the placement group", node.placement_group, settings.placement_group),
                (
                    "the instance profile",
                    _profile_name(node.instance_profile),
                    _profile_name(settings.instance_profile),
                ),
            ]
            if wanted and has != wanted and not (has and wanted is True)
        }
        if differences:
            run = self.existing[0].run
            raise SettingsError(
                f"Run {run} exists with {'; '.join(sorted(differences))}. Its {plural(len(self.existing), 'node')} "
                "stay as they are, and running ones bill.\n"
                f"Pick another name with --run, or end it: {command_hint('terminate', f'--run={run}')}"
            )


def _profile_name(name_or_arn: str | None) -> str | None:
    return name_or_arn and name_or_arn.rpartition("/")[2]
