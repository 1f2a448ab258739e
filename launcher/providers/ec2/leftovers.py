"""Remove the groups of runs that have no nodes. They cost nothing, so one that stays is only reported."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from launcher.errors import CloudError, command_hint
from launcher.events import Alert, Listener
from launcher.providers.ec2 import groups
from launcher.providers.ec2.api import Aws
from launcher.providers.ec2.owners import Owner


def remove(
    aws: Aws,
    run: str | None,
    is_wanted: Callable[[str, Owner, Sequence[groups.Group]], bool],
    has_nodes: Callable[[str, Owner], bool],
    report: Listener,
) -> list[str]:
    """Remove the wanted groups of that run, or of any, and name those that went."""
    removed = []
    with _only_reported(report, "Groups may be left over", command_hint("status", f"--region={aws.region}")):
        for (name, owner), made in groups.groups_by_run(aws, run).items():
            if not is_wanted(name, owner, made) or has_nodes(name, owner):
                continue
            again = command_hint("terminate", f"--run={name}", f"--owner={owner}", f"--region={aws.region}")
            # The security group goes last, and stays if a placement group does: its tag leads to that.
            with _only_reported(report, f"A group of run {name} is left over", again):
                for group in made:
                    if not groups.delete(aws, group, partial(has_nodes, name, owner)):
                        break
                    removed.append(groups.describe(group))
    return removed


@contextmanager
def _only_reported(report: Listener, what: str, command: str) -> Iterator[None]:
    try:
        yield
    except CloudError as error:
        report(Alert(f"{what}, at no cost. {error}\nLater, run: {command}"))
