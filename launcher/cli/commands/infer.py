from launcher.cli.commands.launch import launch, settings_in_reading_order
from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command
from launcher.planning.load import schema
from launcher.providers.ec2.settings import RecipeSettings
from launcher.settings.declaration import names_in
from launcher.settings.groups import TaskSettings
from launcher.workloads import triton
from launcher.workloads.registry import WORKLOADS
from launcher.workloads.triton import InferSettings

USAGE = "infer --model_repository=REPOSITORY [SETTINGS] [IMAGES]"
ALIASES = {
    "models": ("-m", "--model"),
    "batch_sizes": ("-b", "--batch_size"),
    "classes": ("-c",),
    "scaling": ("-s",),
    "protocol": ("-i",),
    "url": ("-u",),
}
"""The flags that Triton's own clients have."""
ONLY_FOR_TRAINING = ("workload", "num_workers", "num_ps", "colocate_ps", "ps_type", "ps_cpu", "ps_memory", "resume")
SHARED_WITH_TRAINING = ("image", "device", "num_gpus", "num_batches", "num_warmup_batches")


def add_flags(parser: Parser) -> None:
    parser.add_argument("named_images", nargs="?", metavar="IMAGES", help="the same as --images")
    for name in names_in(InferSettings):
        parser.add_setting(schema()[name], "Most used", aliases=ALIASES.get(name, ()))
    workload_groups = [group for workload in WORKLOADS.values() for group in workload.settings]
    left_out = {*ONLY_FOR_TRAINING, *names_in(RecipeSettings, TaskSettings, *workload_groups)}
    for declared in settings_in_reading_order():
        if declared.name in SHARED_WITH_TRAINING or declared.name not in left_out:
            parser.add_setting(declared)


@command(USAGE, "measure the throughput and latency of models on Triton", add_flags)
def infer(arguments: Arguments, console: Console) -> None:
    arguments = arguments.with_positional("images", arguments.options.named_images)
    launch.handle(arguments.with_settings(workload=triton.SPEC.name), console)
