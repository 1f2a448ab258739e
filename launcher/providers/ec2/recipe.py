"""What goes into an image: one framework's setup script in ami/, with its options."""

import re
import shlex
from dataclasses import asdict
from typing import NamedTuple

from launcher.bundled import ami_file, recipe_of
from launcher.errors import SettingsError
from launcher.providers.ec2.settings import RecipeSettings
from launcher.settings.declaration import changed_settings
from launcher.types import Framework, short_digest

INSTALLER = "uv_install.py"


class Setup(NamedTuple):
    script: str
    constraints: str
    package: str
    options: tuple[str, ...]
    """The settings that the script reads."""
    workload: str
    """What `ami build --workload` takes to choose it."""
    apt_packages: str = ""
    """What a container image must be given as root, before the script runs."""


SETUPS: dict[Framework, Setup] = {
    "TensorFlow": Setup(
        script="setup.sh",
        constraints="constraints.txt",
        package="tensorflow",
        options=("tensorflow_version", "benchmarks_repo", "benchmarks_commit", "extra_script"),
        workload="",
    ),
    "PyTorch": Setup(
        script="setup_torch.sh",
        constraints="constraints_torch.txt",
        package="torch",
        options=("extra_script",),
        workload="torch",
        apt_packages="g++ python3-dev",
    ),
}


def script_options(settings: RecipeSettings, framework: Framework) -> dict[str, str | None]:
    """Return the settings that the framework's script reads, and refuse those of another framework's."""
    own = SETUPS[framework].options
    if foreign := [f"--{name}" for name in changed_settings(settings) if name not in (*own, "base_ami")]:
        raise SettingsError(f"An image with {framework} does not use {' or '.join(foreign)}. Leave that out.")
    return {name: value for name, value in asdict(settings).items() if name in own}


def setup_script(
    settings: RecipeSettings, accelerator: str, framework: Framework = "TensorFlow", *, check_device: str = "cpu"
) -> str:
    """Return the script with its options, constraints and installer, so that it needs no other file."""
    setup = SETUPS[framework]
    options = {**script_options(settings, framework), "accelerator": accelerator, "check_device": check_device}
    options["constraints"] = ami_file(setup.constraints).strip()
    assignments = (f"{name.upper()}={shlex.quote(value or '')}" for name, value in options.items())
    installer = ["# NOT IN THE RECIPE", f"UV_INSTALL={shlex.quote(ami_file(INSTALLER))}", "# END"]
    return "\n".join([f"# ami/{setup.script}", *assignments, *installer, ami_file(setup.script)])


def version(settings: RecipeSettings, framework: Framework = "TensorFlow") -> str:
    """Return the version of the framework that the script installs."""
    setup = SETUPS[framework]
    chosen = settings.tensorflow_version if "tensorflow_version" in setup.options else None
    return chosen or re.findall(rf"(?m)^{setup.package}==(\S+)", ami_file(setup.constraints))[0]


def digest(settings: RecipeSettings, accelerator: str, framework: Framework = "TensorFlow") -> str:
    """Return the digest of all but the base image. It is stored in images' names and tags."""
    return short_digest(recipe_of(setup_script(settings, accelerator, framework)), 16)


def build_flags(framework: Framework) -> list[str]:
    """Return the flags that make `ami build` install this framework."""
    return [f"--workload={workload}"] if (workload := SETUPS[framework].workload) else []
