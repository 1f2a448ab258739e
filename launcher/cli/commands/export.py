from launcher.cli.commands import launch
from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Command, Parser, command
from launcher.settings.declaration import schema_of
from launcher.settings.groups import SweepSettings


@command(f"kubernetes {launch.USAGE}", "print Kubernetes manifests that run a job", launch.add_flags)
def kubernetes(arguments: Arguments, console: Console) -> None:
    from launcher.export import documents

    made = documents.kubernetes(arguments.settings, console.progress(quiet=arguments.quiet))
    console.result(_as_list(made.objects), made.to_yaml())


def add_tekton_flags(parser: Parser) -> None:
    parser.add_argument("--sweep", metavar="FILE", help="run every cell of this sweep")
    parser.add_argument("--builder_image", metavar="IMAGE", help="first build and push --image with IMAGE's buildah")
    for name in ("runs", "min_gpus", "max_gpus"):
        parser.add_setting(schema_of([SweepSettings])[name])
    launch.add_flags(parser)


@command(f"tekton {launch.USAGE}", "print a Tekton pipeline that runs a job or a sweep", add_tekton_flags)
def tekton(arguments: Arguments, console: Console) -> None:
    from launcher.export import documents

    report = console.progress(quiet=arguments.quiet)
    made = documents.tekton(arguments.settings, arguments.options.sweep, arguments.options.builder_image, report)
    console.result(_as_list(made.objects), made.to_yaml())


def _as_list(objects: object) -> dict[str, object]:
    return {"apiVersion": "v1", "kind": "List", "items": objects}


SUMMARY = "print Kubernetes manifests or a Tekton pipeline"
export = Command("export kubernetes|tekton [SETTINGS]", SUMMARY, subcommands=[kubernetes, tekton])
