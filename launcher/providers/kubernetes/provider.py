"""Each role is one Indexed Job, which grows and shrinks. Its pods only wait: the work comes through `exec`."""

import json
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from http import HTTPStatus
from importlib.resources import files

from launcher.bundled import ami_file
from launcher.concurrency import Interrupt, in_parallel
from launcher.errors import CloudError, NodeError, NodeLost, SettingsError, command_hint
from launcher.events import Alert, Listener, Note, Phase
from launcher.providers.base import Acquired, Provider, ProviderPlan, node_names, reporting_created
from launcher.providers.idle import IdleSwitch, why_halted
from launcher.providers.kubernetes import KubernetesSettings, indexed_jobs, manifests, pod_status
from launcher.providers.kubernetes.api import ROLE_ADVICE, Api, ApiError, load_api
from launcher.providers.kubernetes.indexed_jobs import NamespaceSnapshot, annotation, selector, take_snapshot
from launcher.providers.kubernetes.manifests import OWNER, RUN, SCRATCH, Manifests, Object, object_name, role_sizes
from launcher.providers.kubernetes.pending_pods import PendingPodPolicy
from launcher.remote.shell import Shell
from launcher.settings.groups import Settings
from launcher.state.locations import KEY_SETTINGS, Location
from launcher.types import Leftover, Node, Slot, plural, short_digest

PERMISSIONS = {
    "jobs": ["create", "list", "patch", "delete"],
    "services": ["create", "list", "delete"],
    "pods": ["list", "patch"],
    "pods/exec": ["get", "create"],
    "events": ["list"],
}
"""Without these there is no launch. The NetworkPolicy has a check of its own, because the user may do without it."""
DEADLINE = "launcher/deadline"
SHAPE = "launcher/shape"
EVENT_SECONDS = 1
NO_POLICY = Alert("No NetworkPolicy can be made, so any pod may reach the tasks and give them orders.")
JOB_RULES = {"backoffLimit": 1000, "ttlSecondsAfterFinished": 24 * 3600}
"""A lost pod is replaced and takes no other with it. Pods that ended by themselves keep their output for a day."""


@dataclass(frozen=True, kw_only=True)
class KubernetesPlan(ProviderPlan):
    needs_policy: bool
    """A job that is taken over has a plain plan, and goes on without a NetworkPolicy rather than lose its retries."""


class KubernetesProvider(Provider):
    def __init__(self, settings: Settings, report: Listener, interrupt: Interrupt, began: datetime) -> None:
        super().__init__(settings, report, interrupt, began)
        self._switch = IdleSwitch(settings.limits, began, "pod")
        self._name = object_name(self.run, self.owner)
        self._pod_settings = settings.of(KubernetesSettings)
        self._losses: dict[str, NodeLost] = {}
        """The first cause that was seen for each pod, because the cause is deleted with the pod."""

    def location(self) -> Location:
        found = {name: getattr(self._api, name) for name in ("kubeconfig", "context", "namespace")}
        return Location(
            description=f"in namespace {self._api.namespace} of {self._api.context}",
            settings={"provider": "kubernetes", "owner": self.owner, **found},
            region=self._api.region,
            key_settings=(*KEY_SETTINGS, "context", "namespace"),
        )

    def gpus_per_worker(self) -> int:
        asked, pods = self._settings.task, self._pod_settings
        wants_one = asked.device == "gpu" or asked.gpu_fraction or pods.gpu_resource or pods.gpu_units
        return 0 if asked.device == "cpu" else asked.num_gpus or int(bool(wants_one))

    def plan(self, slots: Sequence[Slot]) -> ProviderPlan:
        manifests.check(self._pod_settings)
        self._check_permissions()
        needs_policy = not self._settings.run.allow_open_ports
        objects = self._manifests(slots)
        policy = objects.network_policy()
        has_policy = self._create_policy(policy, is_needed=needs_policy, dryRun="All")
        snapshot = take_snapshot(self._api, self._name)
        self._switch.keep_deadline(_deadlines(snapshot))
        self._switch.check_kept_deadline()
        existing = {node.name: node for node in snapshot.nodes()}
        requests = []
        for role, size in role_sizes(slots).items():
            if job := self._usable_job(snapshot, role, size):
                self._check_shape(objects, role, job)
            else:
                requests.append(self._job(objects, role))
        for request in requests:
            try:
                self._api.create("jobs", request, dryRun="All")
            except ApiError as error:
                if error.status == HTTPStatus.UNPROCESSABLE_ENTITY:
                    raise SettingsError(str(error)) from None
                raise
        remarks = list(self._switch.remarks())
        if not (self.gpus_per_worker() or self._settings.task.device):
            remarks.append(Note("The pods ask for no GPU. For GPUs, give --num_gpus."))
        reused = [existing.pop(name) for name in node_names(slots) if name in existing]
        if requests:
            requests.append(objects.service())
        if has_policy:
            requests.append(policy)
        else:
            remarks.append(NO_POLICY)
        spare = list(existing.values())
        return KubernetesPlan(
            slots=slots, reused=reused, spare=spare, requests=requests, remarks=remarks, needs_policy=needs_policy
        )

    def acquire(self, plan: ProviderPlan, job: str | None, kept: Sequence[Node]) -> Acquired:
        objects = self._manifests(plan.slots)
        added: set[str] = set()
        with reporting_created(lambda: [node for node in self.own_nodes() if node.name in added] if added else []):
            snapshot = take_snapshot(self._api, self._name)
            self._switch.keep_deadline(_deadlines(snapshot))
            old_problems = self._old_problems(snapshot)
            jobs = []
            for role, size in role_sizes(plan.slots).items():
                indexed_job, have = self._make_room(snapshot, role, size)
                missing = {f"{role}/{rank}" for rank in range(have, size)}
                added |= missing  # Before the call, whose answer may get lost.
                if indexed_job and missing:
                    indexed_jobs.resize(self._api, indexed_job, size)
                indexed_job = indexed_job or self._api.create("jobs", self._job(objects, role))
                if indexed_job:
                    jobs.append(indexed_job)
                else:
                    added -= missing  # Another launch has just made that Job.
            self._create_network(objects, jobs, needs_policy=isinstance(plan, KubernetesPlan) and plan.needs_policy)
            nodes = self._await_pods(node_names(plan.slots), kept, old_problems)
        return Acquired(nodes, [node for node in nodes if node.name in added])

    def successors(self, nodes: Sequence[Node]) -> list[Node]:
        current = {}
        with suppress(CloudError):  # They can end by their ranks all the same.
            current = {node.name: node for node in self.own_nodes()} if nodes else {}
        return list(dict.fromkeys(current.get(node.name, node) for node in nodes))

    def assign(self, nodes: Sequence[Node], job: str) -> None:
        def annotate(node: Node) -> None:
            with suppress(ApiError):  # If the pod has gone, its shell says why.
                self._api.patch("pods", node.id, {"metadata": {"annotations": {indexed_jobs.JOB: job}}})

        in_parallel(annotate, nodes)

    def set_limits(self, shells: Sequence[Shell], spare: Sequence[Node] = ()) -> None:
        def begin(shell: Shell) -> None:
            self._switch.write(shell)
            self._ran_out_of_memory(shell)  # So that what was killed before is not held against this job.

        jobs = self._api.find("jobs", labelSelector=selector(self._name))
        if not all(annotation(job, DEADLINE) for job in jobs):  # Release 0.1.0 kept the deadline only in the pods.
            self._switch.read_deadlines(shells, self._interrupt)
        in_parallel(begin, shells, fail_fast=self._interrupt)
        deadline = str(self._switch.limits.deadline)
        for job in jobs:
            if annotation(job, DEADLINE) != deadline:
                self._api.patch("jobs", job["metadata"]["name"], {"metadata": {"annotations": {DEADLINE: deadline}}})

    def nodes(self, *, run: str | None = None, key_name: str | None = None) -> list[Node]:
        if key_name:
            return []
        return [node for node in take_snapshot(self._api).nodes() if run in (None, node.run)]

    def losses(self, nodes: Sequence[Node]) -> dict[str, NodeLost]:
        pods = {pod["metadata"]["name"]: pod for pod in self._api.find("pods", labelSelector=selector())}
        for node in nodes:
            if loss := pod_status.loss(node.name, pods.get(node.id)):
                self._losses.setdefault(node.id, loss)
        return {node.id: self._losses[node.id] for node in nodes if node.id in self._losses}

    def diagnose(self, shell: Shell) -> NodeLost | None:
        if self._ran_out_of_memory(shell):
            return pod_status.out_of_memory(shell.node.name)
        return why_halted(shell, SCRATCH)

    def release(self, nodes: Sequence[Node]) -> None:
        by_run: dict[str, set[str]] = {}
        for node in nodes:
            by_run.setdefault(object_name(str(node.run), node.owner), set()).add(node.name)
        in_parallel(lambda name: indexed_jobs.end_ranks(self._api, name, by_run[name]), by_run)

    def how_to_end(self, nodes: Sequence[Node]) -> str:
        where = f"--context={self._api.context} --namespace={self._api.namespace}"
        return f"To end them: kubectl {where} delete jobs --selector={selector(self._name)}"

    def how_to_replace(self, nodes: Sequence[Node]) -> str:
        machines = " ".join(dict.fromkeys(str(node.zone) for node in nodes))
        return (
            f"A new pod might get the same GPU. Ask the cluster's administrator for `kubectl cordon {machines}`, "
            f"and launch again after {command_hint('terminate', f'--run={self.run}')}"
        )

    def leftovers(self, run: str | None) -> list[Leftover]:
        return list(self._objects(run).values())

    def remove_leftovers(
        self, *, run: str | None, key_name: str | None, owner: str | None, spare_launches: bool
    ) -> list[str]:
        if key_name:
            return []
        objects = self._objects(run)  # First, so that a launch that begins meanwhile is seen to have nodes.
        in_use = {(node.run, node.owner) for node in self.nodes(run=run)} if objects else set()
        removed = []
        for (resource, name), leftover in objects.items():
            if (leftover.run, leftover.owner) not in in_use and owner in (None, leftover.owner):
                self._api.remove(resource, name)
                removed.append(leftover.description)
        return removed

    def shell(self, node: Node, gpus: int = 0) -> Shell:
        from launcher.providers.kubernetes.shell import PodShell  # It needs the extra.

        return PodShell(node, self._api, self, self._settings.job.start_timeout, self._report, self._interrupt)

    @cached_property
    def _api(self) -> Api:
        return load_api(self._pod_settings, self._report, self._interrupt)

    def _manifests(self, slots: Sequence[Slot]) -> Manifests:
        return Manifests(self._name, self._settings.run, self._pod_settings, slots, indexed_jobs.OURS)

    def _ran_out_of_memory(self, shell: Shell) -> bool:
        """Return whether the kernel has killed a process in the pod since this was last asked."""
        command = shlex.join(["sh", "-c", _script("oom_kills.sh"), f"{SCRATCH}/oom-kills"])
        with suppress(NodeError):
            return bool(shell.check("check the memory", command))
        return False

    def _objects(self, run: str | None) -> dict[tuple[str, str], Leftover]:
        """Return the Services and Jobs of that run, or of any, by resource and name."""
        objects = {}
        for resource, kind in [("services", "Service"), ("jobs", "Job")]:
            for item in self._api.find(resource, labelSelector=selector()):
                name = item["metadata"]["name"]
                if run in (None, annotation(item, RUN)):
                    objects[resource, name] = Leftover(annotation(item, RUN), annotation(item, OWNER), f"{kind} {name}")
        return objects

    def _check_permissions(self) -> None:
        needs = [(verb, resource) for resource, verbs in PERMISSIONS.items() for verb in verbs]
        answers = in_parallel(lambda need: self._api.allows(*need), needs)
        if denied := [" ".join(need) for need, allowed in zip(needs, answers, strict=True) if not allowed]:
            raise CloudError(f"Permission denied {self.location()}: you may not {', '.join(denied)}.\n{ROLE_ADVICE}")

    def _check_shape(self, objects: Manifests, role: str, job: Object) -> None:
        has = json.loads(annotation(job, SHAPE))
        wanted = json.loads(json.dumps(objects.shape(role)))
        if changes := [name for name in {**has, **wanted} if has.get(name) != wanted.get(name)]:
            differences = "; ".join(f"{name} is {has.get(name)}, not {wanted.get(name)}" for name in changes)
            raise self._mismatch(f"has {role} pods whose {differences}")

    def _mismatch(self, what: str) -> SettingsError:
        end = command_hint("terminate", f"--run={self.run}")
        return SettingsError(f"Run {self.run} {what}.\nPick another name with --run, or end it first: {end}")

    def _usable_job(self, snapshot: NamespaceSnapshot, role: str, size: int) -> Object | None:
        """Return the role's Job if it has pods. Raise if it lacks a rank that it cannot be given."""
        if not (job := snapshot.job(role)) or indexed_jobs.is_finished(job):
            return None
        ranks = snapshot.ranks(role)
        gap = min(set(range(len(ranks) + 1)) - set(ranks))
        if gap < min(size, len(ranks)):
            raise self._mismatch(f"cannot get {role}/{gap} back, which has ended by itself while higher ranks live")
        if 0 < len(ranks) < size and indexed_jobs.is_queued(job):
            raise self._mismatch(f"cannot grow to {plural(size, f'{role} pod')}: Kueue would restart those that it has")
        return job if ranks else None

    def _job(self, objects: Manifests, role: str) -> Object:
        script = f"{manifests.ENTER_HOME} || exit\n{_script('pod.sh')}"
        command = ["sh", "-c", script, f"{SCRATCH}/pod", ami_file("idle_switch.sh"), *map(str, self._switch.limits)]
        program = {"command": command, "env": [manifests.own_field("POD_NAME", "metadata.name")]}
        job = objects.job(role, program, JOB_RULES)
        job["metadata"]["annotations"][DEADLINE] = str(self._switch.limits.deadline)
        job["metadata"]["annotations"][SHAPE] = json.dumps(objects.shape(role))
        return job

    def _make_room(self, snapshot: NamespaceSnapshot, role: str, size: int) -> tuple[Object | None, int]:
        """Return the role's Job, if it has a usable one, and its number of pods.

        A Job never brings back a rank that has ended by itself, so one that must grow first shrinks below that rank.
        """
        job = self._usable_job(snapshot, role, size)
        have = len(snapshot.ranks(role)) if job else 0
        if have < size:
            self._interrupt.check()
            if (old := snapshot.job(role)) and (not job or old["spec"]["completions"] > have):
                indexed_jobs.resize(self._api, old, have)
                indexed_jobs.await_shrinking(self._api, self._name, {role: have})
        return job, have

    def _create_network(self, objects: Manifests, jobs: Sequence[Object], *, needs_policy: bool) -> None:
        """Create the Service and the NetworkPolicy. They go with the Jobs, so a policy needs only `create`."""
        self._api.create("services", _owned_by(jobs, objects.service()))
        owners = self._api.find("jobs", labelSelector=selector(self._name))  # Another launch may have made some.
        policy = _owned_by(owners, objects.network_policy())
        # Named for its owners: a policy of earlier Jobs may still exist, and be removed a moment later.
        digest = short_digest(repr(sorted(job["metadata"]["uid"] for job in owners)), 6)
        policy["metadata"]["name"] += f"-{digest}"
        is_open = owners and not self._create_policy(policy, is_needed=needs_policy)
        if is_open and not self._settings.run.allow_open_ports:  # With it, the plan has said so.
            self._report(NO_POLICY)

    def _create_policy(self, policy: Object, *, is_needed: bool, **query: str) -> bool:
        """Return whether the cluster has accepted the policy. Raise if it has not and the policy is needed."""
        try:
            self._api.create(manifests.POLICIES, policy, **query)
        except ApiError as error:
            if error.is_transient:
                raise
            if is_needed:
                raise CloudError(
                    f"Without a NetworkPolicy, any pod could reach the tasks and give them orders. {error}\n"
                    "If something else keeps other pods away, give --allow_open_ports."
                ) from error
            return False
        return True

    def _old_problems(self, snapshot: NamespaceSnapshot) -> set[str]:
        """Return the names of the run's ended pods, and the versions of the warnings so far."""
        ended = {pod["metadata"]["name"] for pod in snapshot.pods} - {node.id for node in snapshot.nodes()}
        return ended | self._warnings().keys() if snapshot.jobs else ended

    def _await_pods(self, names: Sequence[str], kept: Sequence[Node], old_problems: set[str]) -> list[Node]:
        """Return the nodes once all run. Raise as soon as the cluster says that they will not."""
        minutes, seconds = self._settings.limits.wait_for_capacity, self._settings.job.start_timeout
        policy = PendingPodPolicy(minutes, seconds, lambda text: self._report(Alert(text)))
        events_read = time.monotonic()
        while True:
            snapshot = take_snapshot(self._api, self._name)
            pods = {pod["metadata"]["name"]: pod for pod in snapshot.pods}
            for node in kept:
                if loss := pod_status.loss(node.name, pods.get(node.id)):
                    raise loss
            running = {node.name: node for node in snapshot.nodes() if node.state == "running"}
            missing = set(names) - running.keys()
            self._report(Phase("Starting pods", len(names) - len(missing), len(names)))
            if not missing:
                return [running[name] for name in names]
            new_pods = (pod for name, pod in pods.items() if name not in old_problems)
            pending = [pod for pod in new_pods if pod_status.name_of(pod) in missing]
            for pod in pending:
                if loss := pod_status.loss(pod_status.name_of(pod), pod):
                    raise loss
            news = []
            if time.monotonic() - events_read > EVENT_SECONDS:
                events_read = time.monotonic()
                news = [warning for version, warning in self._warnings().items() if version not in old_problems]
            policy.check(snapshot.jobs, pending, news)
            self._interrupt.sleep(max(0.1, len(names) / 200))

    def _warnings(self) -> dict[str, Object]:
        """Return the namespace's warnings by their version, which changes when one happens again."""
        events = self._api.find("events", fieldSelector="type=Warning")
        return {event["metadata"]["resourceVersion"]: event for event in events}


def _owned_by(jobs: Sequence[Object], item: Object) -> Object:
    """Return the object with the references by which Kubernetes removes it once all of the Jobs have gone."""
    references = [
        {"apiVersion": "batch/v1", "kind": "Job", "name": job["metadata"]["name"], "uid": job["metadata"]["uid"]}
        for job in jobs
    ]
    return {**item, "metadata": {**item["metadata"], "ownerReferences": references}}


def _deadlines(snapshot: NamespaceSnapshot) -> list[int]:
    """Return the deadlines of the Jobs that still have pods."""
    deadlines = (annotation(job, DEADLINE) for job in snapshot.jobs if not indexed_jobs.is_finished(job))
    return [int(text) for text in deadlines if text.isdecimal()]


def _script(name: str) -> str:
    return files("launcher.providers.kubernetes").joinpath(name).read_text()
