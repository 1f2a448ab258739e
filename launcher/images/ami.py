"""`ami build`: a command job that runs the setup script on one node, of which EC2 then makes an image."""

import secrets
import shlex
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from launcher.bundled import ami_file
from launcher.concurrency import Interrupt, Interrupted
from launcher.errors import CloudError, JobCancelled, JobFailed, SettingsError, command_hint
from launcher.events import Alert, Listener, Note, Phase
from launcher.images import BUILD_SETTINGS, framework_for
from launcher.jobs.supervisor import Supervisor, create_supervisor
from launcher.jobs.termination import end_run
from launcher.planning.load import check_limits, some_values, with_defaults
from launcher.planning.local_files import read_scripts
from launcher.planning.plans import Plan, make_plan
from launcher.providers.ec2 import gpu_checks, images, instances, recipe
from launcher.providers.ec2.api import INSTANCE, Aws
from launcher.providers.ec2.catalog import Catalog
from launcher.providers.ec2.gpu_checks import KnownImage
from launcher.providers.ec2.images import Image
from launcher.providers.ec2.settings import Ec2Settings, RecipeSettings
from launcher.settings.groups import Settings
from launcher.settings.guards import refuse_sweep_variables
from launcher.types import Failure

COMPILE = 'python -m compileall -qq -j 0 "$HOME/launcher-env/lib" >/dev/null 2>&1 || :'
"""uv leaves no bytecode, and each node of the image would compile what it imports. Some files are not meant to."""


def account(keywords: Mapping[str, Any]) -> Aws:
    return Aws.connect(with_defaults(some_values(keywords, ("region", "profile"))).aws)


def find_built(aws: Aws, ids: list[str]) -> list[Image]:
    built = {image.id: image for image in images.built_images(aws)}
    if unknown := [ami for ami in ids if ami not in built]:
        raise SettingsError(
            f"The launcher has built no image {', '.join(unknown)} in {aws.region}, and deletes no others.\n"
            f"To list them: {command_hint('ami', 'list')}"
        )
    return [built[ami] for ami in dict.fromkeys(ids)]


class Build:
    """One run of `ami build`. Nothing is read, checked or created before `carry_out`."""

    def __init__(self, keywords: Mapping[str, Any], report: Listener) -> None:
        self.interrupt = Interrupt()
        self.run = f"ami-build-{secrets.token_hex(3)}"
        self._keywords = keywords
        self._report = report

    def carry_out(self) -> Image:
        """Return the image for the recipe, and build it unless that has been done before."""
        values = some_values(self._keywords, BUILD_SETTINGS)
        settings, framework = self._load_settings(values), framework_for(values)
        aws = Aws.connect(settings.aws, self.interrupt)
        ec2, options = settings.of(Ec2Settings), settings.of(RecipeSettings)
        worker_type = Catalog(aws).require(ec2.worker_type)
        base = Image.of(images.describe(aws, images.base_image(aws, worker_type, options)))
        digest = recipe.digest(options, worker_type.accelerator, framework)
        disk_gb = ec2.disk_gb or base.size_gb + images.SETUP_GB
        name = f"launcher-{worker_type.accelerator}-{digest}-{base.id}-{disk_gb}gb"
        for earlier in images.built_images(aws):
            if earlier.name == name and earlier.state in ("available", "pending"):
                self._report(Note(f"The recipe has not changed since {earlier.id} was built."))
                if settings.job.env:
                    self._report(Alert("--env is no part of a recipe. To build with other values, delete that image."))
                return self._await_image(aws, name)
            if earlier.name == name:
                images.delete(aws, earlier)
        device = settings.task.device or ("gpu" if worker_type.gpus else "cpu")
        known = KnownImage.of_recipe(options, framework)
        if device == "gpu" and (problem := gpu_checks.image_problem(worker_type, known)):
            raise SettingsError(
                f"{problem}\nBuild on another --worker_type, or skip the GPU's check with --device=cpu."
            )
        script = recipe.setup_script(options, worker_type.accelerator, framework, check_device=device)
        script += f"{COMPILE}\n"
        no_recipe = asdict(RecipeSettings())  # The script has it already.
        builder = settings.replace(**no_recipe, ami=base.id, disk_gb=disk_gb, python="python3", command=script)
        plan = make_plan(builder, self._report, self.interrupt)
        tags = {
            **dict(ec2.tags),
            "Name": name,
            instances.FORMAT: "1",
            instances.OWNER: plan.provider.owner,
            images.RECIPE: digest,
            images.DEFAULT_RECIPE: str(options == RecipeSettings()).lower(),
            images.BASE: base.id,
            images.ACCELERATOR: worker_type.accelerator,
            images.VERSION_TAGS[framework]: recipe.version(options, framework),
        }
        return self._build(aws, plan, name, tags)

    def _load_settings(self, values: Mapping[str, Any]) -> Settings:
        job = {"run": self.run, "workload": "command", "max_attempts": 1, "image": None}
        settings = with_defaults({**values, **job})
        refuse_sweep_variables()
        check_limits(settings)
        return settings.replace(extra_script=read_scripts("extra_script", settings.of(RecipeSettings).extra_script))

    def _build(self, aws: Aws, plan: Plan, name: str, tags: Mapping[str, str]) -> Image:
        supervisor = create_supervisor(plan)
        try:
            self._set_up(supervisor)
            (builder,) = supervisor.created()
            self._report(Phase("Removing the builder's keys and identity"))
            with closing(plan.provider.shell(builder)) as shell:
                shell.check("remove the keys", shlex.join(["sh", "-c", ami_file("seal.sh")]))
            self.interrupt.check()
            aws.uninterruptible.call(
                "ec2:CreateImage",  # EC2 restarts the instance, so that its disk is consistent.
                ignoring=["InvalidAMIName.Duplicate"],
                target=(INSTANCE, [builder.id]),
                InstanceId=builder.id,
                Name=name,
                Description="Made by launcher ami build",
                TagSpecifications=instances.tag_specifications(tags, "image", "snapshot"),
            )
            try:
                return self._await_image(aws, name)
            except Interrupted:
                self._discard(aws.uninterruptible, name)
                raise
        finally:
            if end_run(plan.provider, self._report, supervisor.created(), force=True):
                self._report(Note("Terminated the builder."))
            supervisor.record.write(replace(supervisor.result, billing_nodes=0))

    def _set_up(self, supervisor: Supervisor) -> None:
        try:
            supervisor.run()
        except JobFailed as error:
            if isinstance(error, JobCancelled) or not supervisor.result.tasks:
                raise
            message = f"The setup failed, so no image was made. Its log: {supervisor.result.tasks[0].log}"
            raise JobFailed(Failure("setup_failed", None, message, error.failure.lines)) from error

    def _await_image(self, aws: Aws, name: str) -> Image:
        self._report(Phase("Waiting for EC2 to make the image"))
        image = images.await_named(aws, name)
        if image.state != "available":
            self._discard(aws.uninterruptible, name)
            raise CloudError(f"EC2 did not finish the image {image.id}: it is {image.state}. Build it again.")
        return image

    def _discard(self, aws: Aws, name: str) -> None:
        try:
            images.delete(aws, images.await_named(aws, name, ready=False))
        except CloudError as error:
            self._report(Alert(f"An unfinished image may be left. {error}\nTo look: {command_hint('ami', 'list')}"))
