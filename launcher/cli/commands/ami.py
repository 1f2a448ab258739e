from dataclasses import asdict
from typing import TYPE_CHECKING

from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Command, Parser, command
from launcher.display.text import printable, table
from launcher.errors import INTERRUPTED_EXIT_CODE, Problems, SettingsError, command_hint
from launcher.images import BUILD_SETTINGS
from launcher.types import plural

if TYPE_CHECKING:
    from launcher.providers.ec2.images import Image


def add_build_flags(parser: Parser) -> None:
    parser.add_switch("container", "build a container image here, and push it to --image or else to ECR")
    parser.add_argument("--engine", choices=["docker", "podman"], help="for --container (default: the first found)")
    parser.add_settings(BUILD_SETTINGS, "Settings")


@command("build [FLAGS]", "build an AMI for --worker_type, or a container image", add_build_flags)
def build(arguments: Arguments, console: Console) -> None:
    from launcher.cli.signals import run_interruptibly
    from launcher.images import container
    from launcher.images.ami import Build
    from launcher.state.result import JobResult

    options = arguments.options
    report = console.progress(quiet=arguments.quiet)
    if options.container:
        pushed = container.build(arguments.settings, options.engine, report)
        console.result({"image": pushed, "digest": pushed.partition("@")[2]}, f"export LAUNCHER_IMAGE={pushed}")
        return
    if options.engine or arguments.settings["image"]:
        raise SettingsError("--image and --engine are for a container image. Add --container.")
    work = Build(arguments.settings, report)
    so_far = JobResult(run=work.run, status="running")
    image = run_interruptibly(work.carry_out, work.interrupt, lambda: so_far, console, "Stopping and cleaning up.")
    console.result(asdict(image), f"export AMI={image.id}")


def add_account_flags(parser: Parser) -> None:
    parser.add_settings(["region", "profile"])


@command("list [FLAGS]", "list the images that were built", add_account_flags)
def list_images(arguments: Arguments, console: Console) -> None:
    from launcher.images.ami import account
    from launcher.providers.ec2.images import built_images

    aws = account(arguments.settings)
    found = built_images(aws)
    nothing = f"There are no images of the launcher's in {aws.region}. To make one: {command_hint('ami', 'build')}"
    console.result(list(map(asdict, found)), _table(found) if found else nothing)


def add_delete_flags(parser: Parser) -> None:
    parser.add_argument("ids", nargs="+", metavar="AMI", help="an id from `ami list`")
    add_account_flags(parser)


@command("delete AMI... [FLAGS]", "delete built images and their snapshots", add_delete_flags)
def delete(arguments: Arguments, console: Console) -> int:
    from launcher.images.ami import account, find_built
    from launcher.providers.ec2 import images

    aws = account(arguments.settings)
    found = find_built(aws, arguments.options.ids)
    what = f"{plural(len(found), 'image')} with {plural(sum(len(image.snapshots) for image in found), 'snapshot')}"
    console.say(f"To delete, in {aws.region}:\n{_table(found)}")
    for image in found:
        if runs := images.runs_using(aws, image):
            console.say(f"Run {', '.join(runs)} has nodes of {image.id}, and could then neither add nor replace any.")
    if not (arguments.options.yes or console.confirm(f"Delete {what}?")):
        console.result([], "Nothing was deleted.")
        return INTERRUPTED_EXIT_CODE
    problems = Problems()
    for image in found:
        with problems.noted():
            images.delete(aws, image)
    problems.raise_all()
    console.result(list(map(asdict, found)), f"Deleted {what}.")
    return 0


def _table(images: "list[Image]") -> str:
    rows = [["AMI", "STATE", "FOR", "FRAMEWORK", "DISK", "BASE", "OWNER", "CREATED (UTC)"]]
    for image in images:
        hardware = f"{image.architecture} {image.accelerator}"
        created = image.created[:16].replace("T", " ")
        framework = image.version and f"{image.framework} {image.version}"
        cells = [image.id, image.state, hardware, framework, f"{image.size_gb} GB", image.base, image.owner]
        rows.append([cell or "-" for cell in (*cells, created)])
    return printable(table(rows))


SUMMARY = "build, list or delete images with TensorFlow or PyTorch"
ami = Command("ami build|list|delete", SUMMARY, subcommands=[build, list_images, delete])
