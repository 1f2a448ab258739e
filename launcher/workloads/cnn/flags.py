"""What may follow `--` for the cnn workload, so that a slip costs no node. The program checks how flags combine."""

import argparse
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from launcher.errors import SettingsError

FLAGS: dict[str, Any] = {
    "cross_replica_sync": Annotated[str, Field(pattern="(?i)^(true|t|1|false|f|0)$")],
    "all_reduce_spec": Literal["collective", "nccl"],
    "display_every": PositiveInt,
    "init_learning_rate": NonNegativeFloat,
    "momentum": NonNegativeFloat,
    "init_loss_scale": Annotated[float, Field(ge=1)],
    "tf_random_seed": NonNegativeInt,
    "first_label": Literal["0", "1"],
    "train_dir": str,
    "save_model_secs": NonNegativeFloat,
    "save_model_steps": PositiveInt,
    "weights_file": str,
    "keras_weights_file": Annotated[str, Field(pattern=r"\.weights\.h5$")],
}


def check_flags(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in FLAGS:
        parser.add_argument(f"--{name}")
    switches = ("--cross_replica_sync", "--nocross_replica_sync")
    try:
        given, unknown = parser.parse_known_args([word for word in words if word not in switches])
    except argparse.ArgumentError as error:
        raise SettingsError(f"After --: {error}.") from error
    if unknown:
        raise SettingsError(
            f"The cnn workload does not support {' '.join(unknown)}. After -- it takes: {', '.join(sorted(FLAGS))}."
        )
    for name, value in vars(given).items():
        try:
            TypeAdapter(FLAGS[name] | None).validate_python(value)
        except ValidationError as error:
            raise SettingsError(f"--{name}={value}: {error.errors()[0]['msg']}.") from error
