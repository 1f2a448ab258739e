"""`ami build`: a command job that runs the setup script on one node, of which EC2 then makes an image."""

import re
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
from launcher.images import BUILD_SETTINGS
from launcher.jobs.supervisor import Supervisor
from launcher.jobs.termination import end_run
from launcher.planning.load import check_limits, some_values, with_defaults
from launcher.planning.local_files import read_scripts
from launcher.planning.plans import Plan, make_plan
from launcher.providers.ec2 import images, instances, recipe
from launcher.providers.ec2.api import Aws
from launcher.providers.ec2.catalog import Catalog
from launcher.providers.ec2.images import Image
from launcher.providers.ec2.settings import Ec2Settings, RecipeSettings
from launcher.settings.groups import Settings
from launcher.settings.guards import refuse_sweep_variables
from launcher.types import Failure, Node


def account(keywords: Mapping[str, Any]) -> Aws:
    return Aws.connect(with_defaults(some_values(keywords, ("region", "profile"))).aws)


def find_built(aws: Aws, ids: list[str]) -> list[Image]:
    built = {image.id: image for image in images.built_images(aws)}
    if unknown := [each for each in ids if each not in built]:
        raise SettingsError(
            f"The launcher has built no image {', '.join(unknown)} in {aws.region}, and deletes no others.\n"
            f"To list them: {command_hint('ami', 'list')}"
        )
    return [built[each] for each in dict.fromkeys(ids)]


class Build:
    """Creating one changes nothing."""

    def __init__(self, keywords: Mapping[str, Any], report: Listener) -> None:
        self.interrupt = Interrupt()
        self.run = f"ami-build-{secrets.token_hex(3)}"
        self._report = report
        job = {"run": self.run, "workload": "command", "max_attempts": 1}
        settings = with_defaults({**some_values(keywords, BUILD_SETTINGS), **job, "image": None})
        refuse_sweep_variables()
        check_limits(settings)
        self._settings = settings.replace(
            extra_script=read_scripts("extra_script", settings.of(RecipeSettings).extra_script)
        )
        self._steady = Aws.connect(settings.aws)
        self._aws = replace(self._steady, interrupt=self.interrupt)

    def carry_out(self) -> Image:
        catalog, options = Catalog(self._aws), self._settings.of(RecipeSettings)
        kind = catalog.require(self._settings.of(Ec2Settings).worker_type)
        base = Image.of(catalog.image(images.base_image(self._aws, kind, options)))
        digest = recipe.digest(options, kind.accelerator)
        disk_gb = self._settings.of(Ec2Settings).disk_gb or base.size_gb + images.SETUP_GB
        name = f"launcher-{kind.accelerator}-{digest}-{base.id}-{disk_gb}gb"
        for earlier in images.built_images(self._aws):
            if earlier.name == name and earlier.state in ("available", "pending"):
                self._report(Note(f"The recipe has not changed since {earlier.id} was built."))
                if self._settings.job.env:
                    self._report(Alert("--env is no part of a recipe. To build with other values, delete that image."))
                return self._finished(name)
            if earlier.name == name:
                images.delete(self._aws, earlier)
        script = recipe.setup_script(
            options, kind.accelerator, check_device=self._settings.task.device or ("gpu" if kind.gpus else "cpu")
        )
        plan = make_plan(self._builder_settings(base, disk_gb, script), self._report, self.interrupt)
        pinned = re.findall(r"(?m)^tensorflow==(\S+)", ami_file("constraints.txt"))
        tags = {
            **dict(self._settings.of(Ec2Settings).tags),
            "Name": name,
            instances.FORMAT: "1",
            instances.OWNER: plan.provider.owner,
            images.RECIPE: digest,
            images.DEFAULT_RECIPE: str(options == RecipeSettings()).lower(),
            images.BASE: base.id,
            images.ACCELERATOR: kind.accelerator,
            images.TENSORFLOW: options.tensorflow_version or pinned[0],
        }
        return self._build(plan, name, tags)

    def _builder_settings(self, base: Image, disk_gb: int, script: str) -> Settings:
        bare_image = asdict(RecipeSettings())
        return self._settings.replace(**bare_image, ami=base.id, disk_gb=disk_gb, python="python3", command=script)

    def _build(self, plan: Plan, name: str, tags: Mapping[str, str]) -> Image:
        supervisor = Supervisor(plan)
        try:
            self._set_up(supervisor)
            (builder,) = supervisor.created()
            self._seal(plan, builder)
            self.interrupt.check()
            images.create(self._aws, builder.id, name, tags)
            try:
                return self._finished(name)
            except Interrupted:
                self._discard(name)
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

    def _seal(self, plan: Plan, builder: Node) -> None:
        self._report(Phase("Removing the builder's keys and identity"))
        with closing(plan.provider.shell(builder)) as shell:
            shell.check("remove the keys", shlex.join(["sh", "-c", ami_file("seal.sh")]))

    def _finished(self, name: str) -> Image:
        self._report(Phase("Waiting for EC2 to make the image"))
        image = images.await_named(self._aws, name)
        if image.state != "available":
            self._discard(name)
            raise CloudError(f"EC2 did not finish the image {image.id}: it is {image.state}. Build it again.")
        return image

    def _discard(self, name: str) -> None:
        try:
            images.delete(self._steady, images.await_named(self._steady, name, ready=False))
        except CloudError as error:
            self._report(Alert(f"An unfinished image may be left. {error}\nTo look: {command_hint('ami', 'list')}"))
