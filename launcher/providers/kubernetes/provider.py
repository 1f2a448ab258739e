"""Each role is one Indexed Job, which grows and shrinks. Its pods only wait: the work comes through `exec`."""

import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from http import HTTPStatus
from importlib.resources import files

from launcher.bundled import ami_file
from launcher.concurrency import Interrupt, in_parallel
from launcher.errors import CloudError, NodeError, NodeLost, SettingsError, command_hint
from launcher.events import Alert, Event, Listener, Note
from launcher.providers.base import Acquired, Provider, ProviderPlan, node_names, reporting_created
from launcher.providers.idle import IdleSwitch, why_halted
from launcher.providers.kubernetes import manifests, network_policy, pod_status, sizing
from launcher.providers.kubernetes.api import ROLE_ADVICE, Api, ApiError
from launcher.providers.kubernetes.manifests import (
    OWNER,
    RUN,
    SCRATCH,
    Manifests,
    Object,
    object_name,
    owner_references,
    role_sizes,
)
from launcher.providers.kubernetes.settings import KubernetesSettings
from launcher.providers.kubernetes.snapshot import (
    JOB,
    OURS,
    SHAPE,
    NamespaceSnapshot,
    is_finished,
    note,
    region_of,
    selector,
)
from launcher.providers.kubernetes.starting import Start
from launcher.remote.shell import Shell
from launcher.settings.groups import Settings
from launcher.state.locations import KEY_SETTINGS, Location
from launcher.types import Leftover, Node, Slot, split_name

PERMISSIONS = {
    "jobs": ["create", "list", "patch", "delete"],
    "services": ["create", "list", "delete"],
    "pods": ["list", "patch"],
    "pods/exec": ["get", "create"],
    "events": ["list"],
}
"""Without these there is no launch. The NetworkPolicy has a check of its own, because the user may do without it."""
DEADLINE = "launcher/deadline"
NO_POLICY = Alert("No NetworkPolicy can be made, so any pod may reach the tasks and give them orders.")
JOB_RULES = {"backoffLimit": 1000, "ttlSecondsAfterFinished": 24 * 3600}
"""A lost pod is replaced and takes no other with it. Pods that ended by themselves keep their output for a day."""


class KubernetesProvider(Provider):
    def __init__(self, settings: Settings, report: Listener, interrupt: Interrupt, began: datetime) -> None:
        super().__init__(settings, report, interrupt, began)
        self._switch = IdleSwitch(settings.limits, began, "pod")
        self._name = object_name(self.run, self.owner)
        self._added: set[str] = set()
        self._needs_policy = False
        """Only a planned job does. One that is taken over goes on without it rather than lose its retries."""
        self._losses: dict[str, NodeLost] = {}
        """The first word on each, because the cause goes with the pod."""

    def location(self) -> Location:
        found = {name: getattr(self._api, name) for name in ("kubeconfig", "context", "namespace")}
        return Location(
            description=f"in namespace {self._api.namespace} of {self._api.context}",
            settings={"provider": "kubernetes", "owner": self.owner, **found},
            region=region_of(self._api),
            key_settings=(*KEY_SETTINGS, "context", "namespace"),
        )

    def gpus_per_worker(self) -> int:
        """A pod has what it asks for."""
        asked, pods = self._settings.task, self._settings.of(KubernetesSettings)
        wants_one = asked.device == "gpu" or asked.gpu_fraction or pods.gpu_resource or pods.gpu_units
        return 0 if asked.device == "cpu" else asked.num_gpus or int(bool(wants_one))

    def plan(self, slots: Sequence[Slot]) -> ProviderPlan:
        manifests.check(self._settings.of(KubernetesSettings))
        self._check_permissions()
        self._needs_policy = not self._settings.run.allow_open_ports
        policy = self._manifests(slots).network_policy()
        has_policy = network_policy.create(self._api, policy, is_needed=self._needs_policy, dryRun="All")
        census, sizes = NamespaceSnapshot(self._api, self._name), role_sizes(slots)
        self._switch.keep_deadline(_deadlines(census))
        self._switch.check_kept_deadline()
        existing = {node.name: node for node in census.nodes()}
        requests = []
        for role, size in sizes.items():
            if job := self._usable_job(census, role, size):
                self._check_shape(slots, role, job)
            else:
                requests.append(self._job(slots, role))
        for request in requests:
            try:
                self._api.create("jobs", request, dryRun="All")
            except ApiError as error:
                raise SettingsError(str(error)) if error.status == HTTPStatus.UNPROCESSABLE_ENTITY else error from None
        remarks: list[Event] = list(self._switch.remarks())
        if not (self.gpus_per_worker() or self._settings.task.device):
            remarks.append(Note("The pods ask for no GPU. For GPUs, give --num_gpus."))
        reused = [existing.pop(name) for name in node_names(slots) if name in existing]
        if requests:
            requests.append(self._manifests(slots).service())
        if has_policy:
            requests.append(policy)
        else:
            remarks.append(NO_POLICY)
        return ProviderPlan(
            slots=slots, reused=reused, spare=list(existing.values()), requests=requests, remarks=remarks
        )

    def acquire(self, plan: ProviderPlan, job: str | None, kept: Sequence[Node]) -> Acquired:
        self._added = set()
        with reporting_created(self._created):
            nodes = self._start_pods(plan.slots, kept)
        return Acquired(nodes, [node for node in nodes if node.name in self._added])

    def _start_pods(self, slots: Sequence[Slot], kept: Sequence[Node]) -> list[Node]:
        census = NamespaceSnapshot(self._api, self._name)
        self._switch.keep_deadline(_deadlines(census))
        start = Start(self._api, self._name, census, self._settings, self._report)
        jobs = [self._grow(slots, census, role, size) for role, size in role_sizes(slots).items()]
        service = self._manifests(slots).service()
        service["metadata"]["labels"].update(OURS)
        service["metadata"]["ownerReferences"] = owner_references([job for job in jobs if job])
        self._api.create("services", service)
        owners = self._api.find("jobs", labelSelector=selector(self._name))  # Another launch may have made some.
        policy = network_policy.owned_by(owners, self._manifests(slots).network_policy())
        is_open = owners and not network_policy.create(self._api, policy, is_needed=self._needs_policy)
        if is_open and not self._settings.run.allow_open_ports:  # With it, the plan has said so.
            self._report(NO_POLICY)
        return start.finish(node_names(slots), kept, self._interrupt)

    def _created(self) -> list[Node]:
        return [node for node in self.own_nodes() if node.name in self._added] if self._added else []

    def assign(self, nodes: Sequence[Node], job: str) -> None:
        def annotate(node: Node) -> None:
            with suppress(ApiError):  # If the pod has gone, its shell says why.
                self._api.call("PATCH", "pods", node.id, body={"metadata": {"annotations": {JOB: job}}})

        in_parallel(annotate, nodes)

    def set_limits(self, shells: Sequence[Shell], spare: Sequence[Node] = ()) -> None:
        def begin(shell: Shell) -> None:
            self._switch.write(shell)
            self._ran_out_of_memory(shell)  # So that what was killed before is not held against this job.

        jobs = self._api.find("jobs", labelSelector=selector(self._name))
        if not all(note(job, DEADLINE) for job in jobs):
            self._switch.read_deadlines(shells, self._interrupt)
        in_parallel(begin, shells, fail_fast=self._interrupt)
        deadline = str(self._switch.limits.deadline)
        for job in jobs:
            if note(job, DEADLINE) != deadline:
                change = {"metadata": {"annotations": {DEADLINE: deadline}}}
                self._api.call("PATCH", "jobs", job["metadata"]["name"], body=change)

    def nodes(self, *, run: str | None = None, key_name: str | None = None) -> list[Node]:
        return [] if key_name else [node for node in NamespaceSnapshot(self._api).nodes() if run in (None, node.run)]

    def losses(self, nodes: Sequence[Node]) -> dict[str, NodeLost]:
        pods = {pod["metadata"]["name"]: pod for pod in self._api.find("pods", labelSelector=selector())}
        for node in nodes:
            if loss := pod_status.loss(node.name, pods.get(node.id)):
                self._losses.setdefault(node.id, loss)
        return {node.id: self._losses[node.id] for node in nodes if node.id in self._losses}

    def diagnose(self, shell: Shell) -> NodeLost | None:
        return (
            pod_status.out_of_memory(shell.node.name) if self._ran_out_of_memory(shell) else why_halted(shell, SCRATCH)
        )

    def release(self, nodes: Sequence[Node]) -> None:
        sizing.end(self._api, nodes)

    def how_to_end(self, nodes: Sequence[Node]) -> str:
        where = f"--context={self._api.context} --namespace={self._api.namespace}"
        return f"To end them: kubectl {where} delete jobs --selector={selector(self._name)}"

    def leftovers(self, run: str | None) -> list[Leftover]:
        return [
            Leftover(note(each, RUN), note(each, OWNER), f"{kind[:-1].capitalize()} {each['metadata']['name']}")
            for kind, each in self._objects(run)
        ]

    def tidy(self, *, run: str | None, key_name: str | None, owner: str | None, spare_launches: bool) -> list[str]:
        if key_name:
            return []
        objects = self._objects(run)  # First, so that a launch that begins meanwhile is seen to have nodes.
        in_use = {(node.run, node.owner) for node in self.nodes(run=run)} if objects else set()
        removed = []
        for kind, each in objects:
            if (note(each, RUN), note(each, OWNER)) not in in_use and owner in (None, note(each, OWNER)):
                self._api.remove(kind, each["metadata"]["name"])
                removed.append(f"{kind[:-1].capitalize()} {each['metadata']['name']}")
        return removed

    def shell(self, node: Node, gpus: int = 0) -> Shell:
        from launcher.providers.kubernetes.shell import PodShell  # It needs the extra.

        return PodShell(node, self._api, self, self._settings.job.start_timeout, self._report, self._interrupt)

    @cached_property
    def _api(self) -> Api:
        return Api(self._settings.of(KubernetesSettings))

    def _manifests(self, slots: Sequence[Slot]) -> Manifests:
        return Manifests(self._name, self._settings.run, self._settings.of(KubernetesSettings), slots)

    def _ran_out_of_memory(self, shell: Shell) -> bool:
        """Whether the kernel has killed a process in the pod since this was last asked."""
        command = shlex.join(["sh", "-c", _script("oom_kills.sh"), f"{SCRATCH}/oom-kills"])
        with suppress(NodeError):
            return bool(shell.check("look at the memory", command))
        return False

    def _objects(self, run: str | None) -> list[tuple[str, Object]]:
        found = {kind: self._api.find(kind, labelSelector=selector()) for kind in ("services", "jobs")}
        return [(kind, each) for kind in found for each in found[kind] if run in (None, note(each, RUN))]

    def _check_permissions(self) -> None:
        needs = [(verb, resource) for resource, verbs in PERMISSIONS.items() for verb in verbs]
        answers = in_parallel(lambda need: self._api.allows(*need), needs)
        if denied := [" ".join(need) for need, allowed in zip(needs, answers, strict=True) if not allowed]:
            raise CloudError(f"Permission denied {self.location()}: you may not {', '.join(denied)}.\n{ROLE_ADVICE}")

    def _check_shape(self, slots: Sequence[Slot], role: str, job: Object) -> None:
        has, wanted = json.loads(note(job, SHAPE)), json.loads(json.dumps(self._manifests(slots).shape(role)))
        if changes := [name for name in {**has, **wanted} if has.get(name) != wanted.get(name)]:
            differences = "; ".join(f"{name} is {has.get(name)}, not {wanted.get(name)}" for name in changes)
            raise self._mismatch(f"has {role} pods whose {differences}")

    def _mismatch(self, what: str) -> SettingsError:
        end = command_hint("terminate", f"--run={self.run}")
        return SettingsError(f"Run {self.run} {what}.\nPick another name with --run, or end it first: {end}")

    def _usable_job(self, census: NamespaceSnapshot, role: str, size: int) -> Object | None:
        """A Job never brings back a rank that has ended by itself, so it has to shrink below that one first."""
        if not (job := census.job(role)) or is_finished(job):
            return None
        ranks = [rank for node in census.nodes() for each, rank in [split_name(node.name)] if each == role]
        gap = min(set(range(len(ranks) + 1)) - set(ranks))
        if gap < min(size, len(ranks)):
            raise self._mismatch(f"cannot get {role}/{gap} back, which has ended by itself while higher ranks live")
        return job if ranks else None

    def _job(self, slots: Sequence[Slot], role: str) -> Object:
        script = f"{manifests.ENTER_HOME} || exit\n{_script('pod.sh')}"
        command = ["sh", "-c", script, f"{SCRATCH}/pod", ami_file("idle_switch.sh"), *map(str, self._switch.limits)]
        program = {"command": command, "env": [manifests.own_field("POD_NAME", "metadata.name")]}
        job = self._manifests(slots).job(role, program, JOB_RULES)
        job["metadata"]["annotations"][DEADLINE] = str(self._switch.limits.deadline)
        job["metadata"]["annotations"][SHAPE] = json.dumps(self._manifests(slots).shape(role))
        for metadata in (job["metadata"], job["spec"]["template"]["metadata"]):
            metadata["labels"].update(OURS)
        return job

    def _grow(self, slots: Sequence[Slot], census: NamespaceSnapshot, role: str, size: int) -> Object | None:
        job = self._usable_job(census, role, size)
        have = sum(split_name(node.name)[0] == role for node in census.nodes()) if job else 0
        if have >= size:
            return job
        self._interrupt.check()
        if (old := census.job(role)) and (not job or old["spec"]["completions"] > have):
            sizing.resize(self._api, old, have)
            sizing.await_shrinking(self._api, self._name, {role: have})
        added = {f"{role}/{rank}" for rank in range(have, size)}
        self._added |= added  # Before the call, whose answer may get lost.
        if job:
            sizing.resize(self._api, job, size)
        elif not (job := self._api.create("jobs", self._job(slots, role))):
            self._added -= added  # They are another launch's.
        return job


def _deadlines(census: NamespaceSnapshot) -> list[int]:
    """Those of the Jobs that still have pods."""
    notes = (note(job, DEADLINE) for job in census.jobs if not is_finished(job))
    return [int(text) for text in notes if text.isdecimal()]


def _script(name: str) -> str:
    return files("launcher.providers.kubernetes").joinpath(name).read_text()
