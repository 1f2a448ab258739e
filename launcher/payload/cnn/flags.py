"""The command line. Where tf_cnn_benchmarks has the same flag, it has the same name.

The launcher imports this to check what follows `--`, so it must not import TensorFlow.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import NoReturn

from .errors import BadFlag

MODES_WITH_PS = ("parameter_server", "distributed_replicated")
ALL_REDUCE_MODES = ("replicated", "collective_all_reduce")
SWITCHES = ("xla", "forward_only", "distortions", "cross_replica_sync")


class FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadFlag(message)


def parse_flags(words: Sequence[str]) -> argparse.Namespace:
    flags = build_parser().parse_args(spell_out_switches(words))
    _refuse_unused_flags(flags)
    flags.num_workers = len(flags.worker_hosts) or 1
    if flags.variable_update in MODES_WITH_PS:
        fits = flags.worker_hosts if flags.ps_hosts else flags.num_workers == 1
    else:
        fits = not flags.ps_hosts and (flags.num_workers == 1 or flags.variable_update != "replicated")
    if not fits:
        cluster = f"{len(flags.worker_hosts)} --worker_hosts and {len(flags.ps_hosts)} --ps_hosts"
        raise BadFlag(f"--variable_update={flags.variable_update} cannot run on {cluster}")
    defaults = {
        "init_learning_rate": 0.001 if flags.optimizer == "adam" else 0.01,
        "momentum": 0.9,
        "init_loss_scale": 2.0**15,
        "save_model_secs": 0 if flags.save_model_steps else 60,
        "all_reduce_spec": "nccl" if flags.device == "gpu" else "collective",
    }
    vars(flags).update((name, value) for name, value in defaults.items() if getattr(flags, name) is None)
    return flags


def spell_out_switches(words: Sequence[str]) -> list[str]:
    """Turn `--xla` into `--xla=True` and `--noxla` into `--xla=False`."""
    spelled_out = {f"--{no}{name}": f"--{name}={not no}" for name in SWITCHES for no in ("", "no")}
    return [spelled_out.get(word, word) for word in words]


def user_parser() -> FlagParser:
    """Return the parser of the flags that a user may give after `--`."""
    parser = FlagParser(prog="cnn", allow_abbrev=False, add_help=False)
    add = parser.add_argument
    add("--cross_replica_sync", type=boolean, default=True)
    add("--all_reduce_spec", choices=["collective", "nccl"])
    add("--display_every", type=_number(int, 1), default=10)
    add("--init_learning_rate", type=_number(float, 0))
    add("--momentum", type=_number(float, 0))
    add("--init_loss_scale", type=_number(float, 1))
    add("--tf_random_seed", type=_number(int, 0), default=1234)
    add("--first_label", type=int, choices=[0, 1], help="the TFRecords' label for the model's first output")
    add("--train_dir", help="where worker 0 keeps its checkpoint")
    add("--save_model_secs", type=_number(float, 0))
    add("--save_model_steps", type=_number(int, 1))
    add("--weights_file", help="where worker 0 saves the trained weights, as one .npy vector")
    add("--keras_weights_file", type=_keras_weights_path, help="where worker 0 saves them for Model.load_weights")
    return parser


def build_parser() -> FlagParser:
    """Return the parser of all flags: the user's, and those that the launcher sets."""
    parser = FlagParser(prog="cnn", allow_abbrev=False, parents=[user_parser()])
    add = parser.add_argument
    add("--job_name", choices=["ps", "worker"], default="worker")
    add("--task_index", type=int, default=0)
    add("--ps_hosts", type=lambda text: text.split(","), default=[])
    add("--worker_hosts", type=lambda text: text.split(","), default=[])
    add("--model", default="tiny")
    add("--batch_size", type=_number(int, 1), default=32)
    add("--num_batches", type=_number(int, 1), default=50)
    add("--num_warmup_batches", type=_number(int, 0), default=10)
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--num_gpus", type=_number(int, 1), default=1)
    add("--variable_update", choices=[*MODES_WITH_PS, *ALL_REDUCE_MODES], default="parameter_server")
    add("--precision", choices=["fp32", "fp16", "bf16"], default="fp32")
    add("--optimizer", choices=["sgd", "momentum", "adam"], default="sgd")
    add("--data_dir")
    add("--gpu_memory_frac_for_testing", type=_number(float, 0), default=0)
    add("--copies", type=_number(int, 1), default=1)
    add("--copy_index", type=_number(int, 0), default=0)
    add("--rendezvous", help="HOST:PORT of copy 0, where the copies wait for each other before their timed steps")
    add("--xla", type=boolean, default=False)
    add("--forward_only", type=boolean, default=False)
    add("--distortions", type=boolean, default=False)
    return parser


def boolean(text: str) -> bool:
    return ["false", "f", "0", "true", "t", "1"].index(text.lower()) >= 3


def _keras_weights_path(text: str) -> str:
    if not text.endswith(".weights.h5"):
        raise argparse.ArgumentTypeError("must end in .weights.h5")
    return text


def _number(kind: Callable[[str], float], least: int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return kind(text)

    return number


def _refuse_unused_flags(flags: argparse.Namespace) -> None:
    """Raise BadFlag for a flag that would have no effect."""
    trains = not flags.forward_only
    saves = (trains and flags.train_dir, "--train_dir, and training")
    needs = {
        "momentum": (flags.optimizer == "momentum", "--optimizer=momentum"),
        "init_learning_rate": (trains, "training"),
        "init_loss_scale": (trains and flags.precision != "fp32", "training with --precision=fp16 or bf16"),
        "first_label": (flags.data_dir, "--data_dir"),
        "train_dir": (trains, "training"),
        "save_model_secs": saves,
        "save_model_steps": saves,
        "all_reduce_spec": (flags.variable_update in ALL_REDUCE_MODES, "an all-reduce --variable_update"),
    }
    for name, (is_met, need) in needs.items():
        if (value := getattr(flags, name)) is not None and not is_met:
            raise BadFlag(f"--{name}={value} needs {need}")
    has_ps = flags.ps_hosts and flags.variable_update == "parameter_server"
    conflicts = {
        f"--momentum={flags.momentum} must be below 1": (flags.momentum or 0) >= 1,
        "--distortions needs --data_dir": flags.distortions and not flags.data_dir,
        f"--optimizer={flags.optimizer} needs training": flags.optimizer != "sgd" and not trains,
        "--all_reduce_spec=nccl needs --device=gpu": flags.all_reduce_spec == "nccl" and flags.device != "gpu",
        "--cross_replica_sync=false needs training with --variable_update=parameter_server and a ps": not (
            flags.cross_replica_sync or (has_ps and trains)
        ),
    }
    for message, applies in conflicts.items():
        if applies:
            raise BadFlag(message)
