"""The commands about images."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from launcher.cli.arguments import Arguments
from launcher.cli.commands import progress
from launcher.cli.launching import interruptible
from launcher.cli.output import Console
from launcher.concurrency import Background
from launcher.display.text import printable, table
from launcher.errors import INTERRUPTED_EXIT_CODE, Problems, SettingsError, command_hint
from launcher.state.result import JobResult
from launcher.types import plural

if TYPE_CHECKING:
    from launcher.providers.ec2.images import Image


def build(arguments: Arguments, console: Console) -> None:
    from launcher.images import container
    from launcher.images.ami import Build

    report, options = progress(arguments, console), arguments.options
    if options.container:
        pushed = container.build(arguments.settings, options.engine, report)
        console.result({"image": pushed, "digest": pushed.partition("@")[2]}, f"export LAUNCHER_IMAGE={pushed}")
        return
    if options.engine or arguments.settings["image"]:
        raise SettingsError("--image and --engine are for a container image. Add --container.")
    work = Build(arguments.settings, report)
    so_far = JobResult(run=work.run, status="running")
    with interruptible(work.interrupt, lambda: so_far, console, report, "Stopping and cleaning up."):
        image = Background(work.carry_out, work.interrupt).wait()
    console.result(asdict(image), f"export AMI={image.id}")


def list_images(arguments: Arguments, console: Console) -> None:
    from launcher.images.ami import account
    from launcher.providers.ec2.images import built_images

    aws = account(arguments.settings)
    found = built_images(aws)
    nothing = f"There are no images of the launcher's in {aws.region}. To make one: {command_hint('ami', 'build')}"
    console.result([asdict(each) for each in found], _table(found) if found else nothing)


def delete(arguments: Arguments, console: Console) -> None:
    from launcher.images.ami import account, find_built
    from launcher.providers.ec2 import images

    aws, problems = account(arguments.settings), Problems()
    found = find_built(aws, arguments.options.images)
    what = f"{plural(len(found), 'image')} with {plural(sum(len(each.snapshots) for each in found), 'snapshot')}"
    console.say(f"To delete, in {aws.region}:\n{_table(found)}")
    for image in found:
        if runs := images.runs_using(aws, image):
            console.say(f"Run {', '.join(runs)} has nodes of {image.id}, and could then neither add nor replace any.")
    if not (arguments.options.yes or console.confirm(f"Delete {what}?")):
        console.result([], "Nothing was deleted.")
        sys.exit(INTERRUPTED_EXIT_CODE)
    for image in found:
        with problems.noted():
            images.delete(aws, image)
    problems.raise_all()
    console.result([asdict(each) for each in found], f"Deleted {what}.")


def _table(found: "list[Image]") -> str:
    rows = [["AMI", "STATE", "FOR", "TENSORFLOW", "DISK", "BASE", "OWNER", "CREATED (UTC)"]]
    for each in found:
        cells = [each.id, each.state, f"{each.architecture} {each.accelerator}", each.tensorflow, f"{each.size_gb} GB"]
        rows.append([cell or "-" for cell in (*cells, each.base, each.owner, each.created[:16].replace("T", " "))])
    return printable(table(rows))
