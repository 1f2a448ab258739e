"""`ami build --container`: build ami/Dockerfile with docker or podman, and push it."""

import base64
import re
import shlex
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.bundled import ami_file
from launcher.errors import CloudError, SettingsError
from launcher.events import Listener, Note, Output, Phase
from launcher.images import BUILD_SETTINGS, framework_for
from launcher.planning.ecr import ECR
from launcher.planning.load import some_values, with_defaults
from launcher.planning.local_files import read_scripts
from launcher.providers.base import NotSetUp
from launcher.providers.ec2 import recipe
from launcher.providers.ec2.settings import RecipeSettings
from launcher.settings.groups import ContainerSettings, Settings
from launcher.settings.masking import names_with_secrets
from launcher.types import Framework

ENGINES = ("docker", "podman")
BUILD_ARGUMENTS = ("tensorflow_version", "benchmarks_repo", "benchmarks_commit", "extra_script")
CONTAINER_SETTINGS = (*BUILD_ARGUMENTS, "workload", "image", "device", "region", "profile", "quiet")
REFERENCE = re.compile(r"([\w.-]+(?::\d+)?(?:/[a-z0-9][a-z0-9._-]*)+)(?::(\w[\w.-]{0,127}))?")
OWN_REPOSITORY = "launcher"


def context_files(framework: Framework = "TensorFlow") -> dict[str, str]:
    """Return the files to build from. The Dockerfile runs any framework's script under the name setup.sh."""
    setup = recipe.SETUPS[framework]
    files = {name: ami_file(name) for name in ("Dockerfile", recipe.INSTALLER, setup.constraints)}
    return {**files, "setup.sh": ami_file(setup.script)}


def build_options(settings: RecipeSettings, accelerator: str, framework: Framework = "TensorFlow") -> list[str]:
    """Return the build options that docker, podman and buildah share."""
    values = {"accelerator": accelerator, **recipe.script_options(settings, framework)}
    values["apt_packages"] = recipe.SETUPS[framework].apt_packages
    if names := names_with_secrets(values):
        raise SettingsError(
            f"The image's history would show the credential in the URL in {' and '.join(names)}.\n"
            "Build without it, and give the pods private code with --upload, or with --setup and --env."
        )
    arguments = [f"--build-arg={name.upper()}={value}" for name, value in values.items() if value]
    return ["--platform=linux/amd64", *arguments]


def destination(
    image: str, settings: RecipeSettings, accelerator: str, framework: Framework = "TensorFlow"
) -> tuple[str, str]:
    """Return the repository and the tag, by default the recipe's. A digest is of an earlier build, and ignored."""
    if not (found := REFERENCE.fullmatch(image.partition("@sha256:")[0])):
        raise SettingsError(f"image={image} cannot be pushed to. It must have the form REGISTRY/NAME[:TAG].")
    return found[1], found[2] or f"{accelerator}-{recipe.digest(settings, accelerator, framework)}"


def build(keywords: Mapping[str, Any], engine: str | None, report: Listener) -> str:
    """Build and push the image, and return its reference by digest."""
    values = some_values(keywords, BUILD_SETTINGS)
    if ignored := [name for name in values if name not in CONTAINER_SETTINGS]:
        report(Note(f"Ignored, because they are for an AMI: {', '.join(ignored)}"))
    settings = with_defaults({**values, "extra_script": read_scripts("extra_script", values.get("extra_script"))})
    options, framework = settings.of(RecipeSettings), framework_for(values)
    accelerator = "cpu" if settings.task.device == "cpu" else "nvidia"
    arguments = build_options(options, accelerator, framework)
    if not (engine := next(filter(shutil.which, [engine] if engine else ENGINES), None)):
        raise SettingsError(f"--container needs {' or '.join(ENGINES)} on PATH. Install one, or check --engine.")
    wanted = settings.of(ContainerSettings).image or _own_repository(settings)
    repository, tag = destination(wanted, options, accelerator, framework)
    # Before the build, so that a refusal comes at once. A login lasts twelve hours.
    if found := ECR.fullmatch(repository):
        password = _prepare_ecr(settings, *found.group("account", "region", "name"), report=report)
        login = [engine, "login", "--username=AWS", "--password-stdin", repository.partition("/")[0]]
        _run(login, "Logging in to ECR", report, password)
    with tempfile.TemporaryDirectory() as folder:
        for name, text in context_files(framework).items():
            Path(folder, name).write_text(text)
            Path(folder, name).chmod(0o644)  # The image's user has to read them, whatever the umask.
        image, digest_file = f"{repository}:{tag}", Path(folder, "digest")
        _run([engine, "build", f"--tag={image}", *arguments, folder], "Building", report)
        push_options = [f"--digestfile={digest_file}"] if engine == "podman" else []
        output = _run([engine, "push", *push_options, image], "Pushing", report)
        output = digest_file.read_text() if digest_file.exists() else output
    if not (digests := re.findall(r"(?:^|digest: )(sha256:[0-9a-f]{64})", output)):
        raise CloudError(f"{engine} pushed {image}, but did not tell its digest. Look it up in the registry.")
    report(Note(f"Pushed {image}."))
    return f"{repository}@{digests[-1]}"


def _own_repository(settings: Settings) -> str:
    from launcher.providers.ec2.api import Aws

    try:
        (access,) = Aws.connect(settings.aws).call("ecr:GetAuthorizationToken")["authorizationData"]
    except NotSetUp as error:
        reason = str(error).splitlines()[0]
        raise SettingsError(f"{reason}\nSet up AWS to push to ECR, or name another registry with --image.") from error
    return f"{access['proxyEndpoint'].removeprefix('https://')}/{OWN_REPOSITORY}"


def _prepare_ecr(settings: Settings, account: str, region: str, name: str, *, report: Listener) -> str:
    """Create the repository if it is missing, and return the password."""
    from launcher.providers.ec2.api import Aws

    aws = Aws.connect(replace(settings.aws, region=region))
    missing = ["RepositoryNotFoundException"]
    if not aws.call("ecr:DescribeRepositories", ignoring=missing, registryId=account, repositoryNames=[name]):
        aws.call("ecr:CreateRepository", registryId=account, repositoryName=name)
        report(Note(f"Created the ECR repository {name} in {region}. What it stores bills until you delete it."))
    token = aws.call("ecr:GetAuthorizationToken")["authorizationData"][0]["authorizationToken"]
    return base64.b64decode(token).decode().partition(":")[2]


def _run(words: Sequence[str], phase: str, report: Listener, stdin: str = "") -> str:
    """Run the engine and return its last lines. Ctrl-C reaches it from the terminal."""
    report(Phase(phase))
    last: deque[str] = deque(maxlen=8)
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, text=True, errors="replace", **pipes) as process:
        assert process.stdin and process.stdout
        process.stdin.write(stdin)
        process.stdin.close()
        for line in process.stdout:
            last.append(line.rstrip())
            report(Output(words[0], last[-1]))
    if process.returncode:
        advice = f"\nIf the registry wants a login, run `{words[0]} login` first." if words[1] == "push" else ""
        quoted = "".join(f"\n  | {line}" for line in last)
        raise CloudError(f"`{shlex.join(words[:2])}` exited with code {process.returncode}.{quoted}{advice}")
    return "\n".join(last)
