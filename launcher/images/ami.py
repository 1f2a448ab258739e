"""`ami build`: a command job that runs the setup script on one node, of which EC2 then makes an image."""

import re
import secrets
import shlex
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from launcher.bundled import ami_file
from launcher.concurrency import Interrupt, Interrupted
from launcher.errors import CloudError, JobCancelled, JobFailed, SettingsError, command_hint
from launcher.events import Alert, Listener, Note, Phase
from launcher.jobs.supervisor import Supervisor
from launcher.jobs.termination import end_run
from launcher.planning.plans import Plan, make_plan, with_extra_script
from launcher.providers.ec2 import images, instances, recipe
from launcher.providers.ec2.api import Aws
from launcher.providers.ec2.catalog import Catalog
from launcher.providers.ec2.images import Image
from launcher.settings.groups import BUILDING, CommandSettings, ImageSettings, Settings
from launcher.settings.guards import check_limits, refuse_sweep_variables
from launcher.settings.load import some_values, with_defaults
from launcher.types import Failure, Node


def account(keywords: Mapping[str, Any]) -> Aws:
    return Aws.connect(with_defaults(some_values(keywords, ("region", "profile"))).ec2)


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
        settings = with_defaults({**some_values(keywords, BUILDING), **job, "image": None})
        refuse_sweep_variables()
        check_limits(settings)
        self._settings = replace(settings, image=with_extra_script(settings.image))
        self._steady = Aws.connect(settings.ec2)
        self._aws = replace(self._steady, interrupt=self.interrupt)

    def carry_out(self) -> Image:
        catalog, options = Catalog(self._aws), self._settings.image
        kind = catalog.require(self._settings.ec2.worker_type)
        base = Image.of(catalog.image(images.base_image(self._aws, kind, options)))
        digest = recipe.digest(options, kind.accelerator)
        disk_gb = self._settings.ec2.disk_gb or base.size_gb + images.SETUP_GB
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
            options, kind.accelerator, check_device=self._settings.benchmark.device or ("gpu" if kind.gpus else "cpu")
        )
        plan = make_plan(self._builder_settings(base, disk_gb, script), self._report, self.interrupt)
        pinned = re.findall(r"(?m)^tensorflow==(\S+)", ami_file("constraints.txt"))
        tags = {
            **dict(self._settings.ec2.tags),
            "Name": name,
            instances.FORMAT: "1",
            instances.OWNER: plan.provider.run.owner,
            images.RECIPE: digest,
            images.DEFAULT_RECIPE: str(options == ImageSettings()).lower(),
            images.BASE: base.id,
            images.ACCELERATOR: kind.accelerator,
            images.TENSORFLOW: options.tensorflow_version or pinned[0],
        }
        return self._build(plan, name, tags)

    def _builder_settings(self, base: Image, disk_gb: int, script: str) -> Settings:
        settings = self._settings
        ec2 = replace(settings.ec2, ami=base.id, disk_gb=disk_gb)
        job = replace(settings.job, python="python3")
        return replace(settings, ec2=ec2, job=job, image=ImageSettings(), command=CommandSettings(script))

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
            if end_run(plan.provider, supervisor.created(), force=True):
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
