"""Only one launch at a time may add nodes to a run.

Listings are too stale to decide that, but EC2 lets only one caller create a security group of a given name.
So an empty group is the lock. Its holder keeps it until its new nodes are listed.
"""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from launcher.concurrency import poll
from launcher.errors import CloudError, RunBusy
from launcher.events import Listener, Phase
from launcher.providers.ec2 import groups
from launcher.providers.ec2.api import CONSISTENCY_SECONDS, Aws
from launcher.providers.ec2.instances import tags_of
from launcher.settings.groups import RunSettings

HOLDER = "launcher:claimed_by"
RENEWED = "launcher:claimed_at"
RENEW_SECONDS = 15
EXPIRY_SECONDS = CONSISTENCY_SECONDS
"""By then, whatever a killed holder started is listed."""
LONGEST_WAIT_SECONDS = 600


def is_foreign_claim(aws: Aws, group: groups.Group, holder: str) -> bool:
    """Return whether the group shows that another launch is adding nodes now."""
    tags = tags_of(group)
    renewed = int(tags[RENEWED]) if tags.get(RENEWED, "").isdecimal() else -math.inf
    return tags.get(HOLDER) != holder and abs(aws.now() - renewed) < EXPIRY_SECONDS


@contextmanager
def claimed(
    aws: Aws, run: RunSettings, vpc: str, holder: str, tags: Mapping[str, str], report: Listener
) -> Iterator[None]:
    """Hold the run's claim for the length of the block, after waiting for any other launch that has it."""
    name = f"{groups.group_name(run)}-claim"

    def take() -> str | None:
        stamped = {**tags, HOLDER: holder, RENEWED: str(int(aws.now()))}
        if made := groups.create_group(aws, name, vpc, "Exists while a launch adds nodes to a run", stamped):
            return made
        if (found := groups.find_named(aws, name, vpc)) and is_foreign_claim(aws, found, holder):
            report(Phase(f"Waiting for another launch of this run, for {EXPIRY_SECONDS} s at most if it was killed"))
        elif found and not _delete(aws, found["GroupId"]):  # By id, so never a claim that someone has made since.
            groups.set_tags(aws, [found["GroupId"]], stamped)
            return str(found["GroupId"])
        return None

    if not (group_id := poll(take, LONGEST_WAIT_SECONDS, aws.interrupt, pause=3)):
        raise RunBusy(f"Another launch has been adding nodes to run {run.run} for {LONGEST_WAIT_SECONDS} s. Try again.")

    def stamp(time: float) -> None:
        with suppress(CloudError):  # A claim also expires by itself, and goes with the run's other groups.
            groups.set_tags(aws.uninterruptible.brief, [group_id], {RENEWED: str(int(time))})

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            stamp(aws.now())

    released = threading.Event()
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        if not _delete(aws.uninterruptible, group_id):
            stamp(0)


def _delete(aws: Aws, group_id: str) -> bool:
    """Return whether the claim has gone. If not, it is handed on by its tags, a weaker lock than its name."""
    try:
        aws.call("ec2:DeleteSecurityGroup", ignoring=[groups.NOT_FOUND], GroupId=group_id)
    except CloudError:
        return False
    return True
