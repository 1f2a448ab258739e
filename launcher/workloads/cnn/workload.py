"""The bundled benchmark in payload/cnn, which is pushed to the nodes."""

import hashlib
import symtable
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from launcher.errors import JobFailed, SettingsError
from launcher.payload.cnn.errors import BadFlag
from launcher.payload.cnn.flags import ALL_REDUCE_MODES, spell_out_switches, user_parser
from launcher.settings.declaration import changed_settings
from launcher.settings.groups import Settings
from launcher.types import Failure, split_name
from launcher.workloads.base import NodeFacts, Placement, Preparation, payload_program
from launcher.workloads.benchmark import names_a_file
from launcher.workloads.benchmark.workload import MODES_WITH_PS, Benchmark, with_tensorflow_probe

MODES = (*MODES_WITH_PS, *ALL_REDUCE_MODES)
PACKAGE = "launcher_cnn"
"""This is its name on the nodes, which must leave `cnn` free for a module of the user's."""
SETTINGS_AS_FLAGS = ("precision", "xla", "forward_only", "optimizer", "data_dir", "distortions")


class Cnn(Benchmark):
    small_model = "tiny"
    awaits_services = True

    def __init__(self, settings: Settings, gpus: int) -> None:
        super().__init__(settings, gpus)
        self._model_file, _, self._function = self.model.rpartition(":")
        self._file_on_node = f".launcher-model/{settings.run.run}/{Path(self._model_file).name.replace(':', '_')}"
        self._saves = self.copies == 1 and not self.asked.forward_only
        if self.asked.forward_only:
            self.exchanged_bytes = None

    def check(self) -> None:
        super().check()
        if names_a_file(self.model):
            self._check_model_file()
        self._check_settings()
        _check_flags(self.asked.workload_args)

    @property
    def uploads(self) -> Sequence[str]:
        return [f"{self._model_path}:{self._file_on_node}"] if self._model_file else []

    def preparation(self) -> Preparation:
        files = payload_program("cnn", PACKAGE)
        digest = hashlib.sha256(b"".join(files[name] for name in sorted(files) if name.startswith(PACKAGE))).hexdigest()
        savers = [self.slots[0].node] if self._saves else []
        return with_tensorflow_probe(Preparation(files=files, revision=f"cnn-{digest[:12]}", checkpoint_nodes=savers))

    def program(self, node: NodeFacts) -> list[str]:
        python, keras = node.versions.get("python", "3.10"), node.versions.get("keras", "3")
        if [int(part) for part in python.split(".")[:2]] < [3, 10] or keras.startswith(("1.", "2.")):
            message = (
                f"The cnn workload needs Python 3.10 or newer and Keras 3, but {node.python} is Python {python} "
                f"with Keras {node.versions.get('keras', 'missing')}. Choose another with --activate or --python."
            )
            raise JobFailed(Failure("fatal_environment_error", None, message))
        return [f"{node.folder}/run_cnn.py"]

    def own_flags(self, placement: Placement, hosts: Mapping[str, str]) -> dict[str, Any]:
        asked, node = self.asked, placement.node
        flags = {name: getattr(asked, name) for name in changed_settings(asked) if name in SETTINGS_AS_FLAGS}
        flags["data_dir"] = node.data_folder(asked.data_dir)
        if self._model_file:
            flags["model"] = f"{self._file_on_node}:{self._function}"
        if self._saves:
            flags["train_dir"] = node.checkpoints
            if node.has_output:
                flags["keras_weights_file"] = f"{node.checkpoints}/model.weights.h5"
        if self.copies > 1:  # They meet at the first, to begin their timed steps together.
            first = hosts["copy_hosts"].partition(",")[0]
            address = f"127.0.0.1:{first.rpartition(':')[2]}" if self.copies_share_a_node else first
            flags.update(copies=self.copies, copy_index=split_name(placement.slot.name)[1], rendezvous=address)
        return flags

    def environment(self, node: NodeFacts) -> dict[str, str]:
        return {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "0"}

    @property
    def _model_path(self) -> Path:
        return Path(self._model_file).expanduser().absolute()

    def _check_model_file(self) -> None:
        if not (self._model_file.endswith(".py") and self._function.isidentifier()):
            raise SettingsError(f"model={self.model} must have the form FILE.py:FUNCTION, such as net.py:build.")
        path = self._model_path
        try:
            source = path.read_bytes().decode("utf-8-sig", "replace")
            names = symtable.symtable(source, str(path), "exec").get_identifiers()
        except OSError as error:
            raise SettingsError(f"model={self.model}: cannot read {path}: {error.strerror}.") from error
        except (SyntaxError, ValueError) as error:
            raise SettingsError(f"model={self.model}: {path} is not valid Python: {error}.") from error
        if self._function not in names and "import *" not in source:
            raise SettingsError(f"model={self.model}: {path} has no function {self._function}.")

    def _check_settings(self) -> None:
        asked = self.asked
        unsupported = {
            f"variable_update={self.mode}": self.mode not in MODES,
            "optimizer=rmsprop": asked.optimizer == "rmsprop",
            f"data_name={asked.data_name}": asked.data_name and not (asked.data_name == "imagenet" and asked.data_dir),
            f"benchmarks_dir={asked.benchmarks_dir}": "benchmarks_dir" in changed_settings(asked),
        }
        if refused := [name for name, applies in unsupported.items() if applies]:
            raise SettingsError(
                f"The cnn workload does not support {', '.join(refused)}. "
                "tf_cnn_benchmarks does: use --workload=tf_cnn_benchmarks with a checkout at --benchmarks_dir."
            )
        if asked.distortions and not asked.data_dir:
            raise SettingsError("distortions needs --data_dir: synthetic data is not distorted.")
        if asked.forward_only and asked.optimizer != "sgd":
            raise SettingsError(f"forward_only does not train. Leave out --optimizer={asked.optimizer}.")
        if not self.synchronous and (asked.forward_only or not self.num_ps):
            raise SettingsError("--cross_replica_sync=false needs a parameter server, and no --forward_only.")


@cache
def _check_flags(words: tuple[str, ...]) -> None:
    """Check what follows `--`, so that a typo costs no node. The program checks how flags combine."""
    try:
        flags, unknown = user_parser().parse_known_args(spell_out_switches(words))
    except BadFlag as error:
        raise SettingsError(f"After --: {error}.") from error
    if unknown:
        known = ", ".join(sorted(vars(flags)))
        raise SettingsError(f"The cnn workload does not support {' '.join(unknown)}. After -- it takes: {known}.")
