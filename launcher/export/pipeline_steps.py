"""The steps of an exported Tekton pipeline. They call the API server themselves, so they need no image but the job's.

cell MANIFESTS IMAGE PIPELINE_RUN THROUGHPUT_FILE SUMMARY_FILE
report SUMMARY...
clean PIPELINE_RUN RESOURCE...
"""

import http.client
import json
import os
import ssl
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from launcher.errors import CloudError, LauncherError
from launcher.providers.kubernetes import pod_status
from launcher.providers.kubernetes.manifests import CONTAINER, GROUPS, NAME, RESOURCES, Object, object_name
from launcher.providers.kubernetes.pending_pods import PendingPodPolicy
from launcher.state.result import RESULT_MARK, JobResult, parse_result, rate_name, results_in_log

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PIPELINE_RUN = "launcher/pipeline-run"
PATIENCE_SECONDS, ANSWER_SECONDS = 120, 60
LINK_ERRORS = (OSError, http.client.HTTPException)
LONGEST_SUMMARY = 600
"""All results of a Task share 4,096 bytes."""


def request(method: str, kind: str, rest: str = "", body: Object | None = None) -> Any:
    """The open answer."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    root = f"https://{f'[{host}]' if ':' in host else host}:{port}/{'apis' if '/' in GROUPS[kind] else 'api'}"
    url = f"{root}/{GROUPS[kind]}/namespaces/{(ACCOUNT / 'namespace').read_text()}/{kind}{rest}"
    headers = {"Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}", "Content-Type": "application/json"}
    trust = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The authorities of older clusters lack a key identifier.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust))
    data = json.dumps(body).encode() if body else None
    return opener.open(urllib.request.Request(url, data, headers, method=method), timeout=ANSWER_SECONDS)


def call(method: str, kind: str, rest: str = "", body: Object | None = None) -> Object:
    """Repeated while the trouble may pass. Empty if an earlier try has done the work."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            with request(method, kind, rest, body) as answer:
                return dict(json.load(answer))
        except urllib.error.HTTPError as error:
            if (method, error.code) in [("POST", HTTPStatus.CONFLICT), ("DELETE", HTTPStatus.NOT_FOUND)]:
                return {}
            cause, passes = error.read().decode(errors="replace"), error.code >= HTTPStatus.TOO_MANY_REQUESTS
        except LINK_ERRORS as error:
            cause, passes = repr(error), True
        if not passes or time.monotonic() > deadline:
            raise CloudError(f"{method} {kind}: {cause}")
        time.sleep(1)


def find(kind: str, query: str) -> list[Object]:
    return list(call("GET", kind, f"?{query}")["items"] or [])


def cell(manifests: str, image: str, pipeline_run: str, throughput_file: str, summary_file: str) -> None:
    """A cell that fails is recorded with its cause, and the pipeline goes on."""
    text = Path(manifests).read_text()
    stem = json.loads(text)["name"]
    name = object_name(stem, pipeline_run)
    order = json.loads(text.replace(stem, name))
    print(f"Cell {order['title']}", flush=True)
    try:
        result = _run(order, image, pipeline_run)
    except LauncherError as error:
        result = replace(parse_result(order["unrun"]), job=name, status="failed", failure=error.failure)
        print(f"Error: {error}")
    print(f"{RESULT_MARK}{json.dumps(result.to_dict())}", flush=True)
    clean(pipeline_run, *dict.fromkeys(RESOURCES[made["kind"]] for made in reversed(order["objects"])))
    outcome = f"failed ({result.failure.kind}): {result.failure.message}" if result.failure else result.status
    if result.images_per_sec:
        outcome += f", {result.images_per_sec} {rate_name(result)}"
    Path(throughput_file).write_text(json.dumps(result.images_per_sec))
    Path(summary_file).write_text(json.dumps([order["title"][:LONGEST_SUMMARY], outcome[:LONGEST_SUMMARY]]))


def _run(order: Object, image: str, pipeline_run: str) -> JobResult:
    selector = f"labelSelector={NAME}={order['name']}"
    jobs = [each for each in order["objects"] if each["kind"] == "Job"]
    for job in jobs:
        job["spec"]["template"]["spec"]["containers"][0]["image"] = image
        job["spec"]["template"]["metadata"]["labels"][PIPELINE_RUN] = object_name(pipeline_run)
    for each in order["objects"]:
        each["metadata"]["labels"][PIPELINE_RUN] = object_name(pipeline_run)
        call("POST", RESOURCES[each["kind"]], body=each)
    pods = _await_start(selector, sum(job["spec"]["completions"] for job in jobs), order)
    first = next(pod for pod in pods if pod_status.name_of(pod) == order["first"])
    results: list[JobResult] = []
    for pod in [first, *(each for each in pods if each is not first)]:
        for line in _log(pod):
            results += results_in_log(line)
            if RESULT_MARK not in line:
                print(f"[{pod_status.name_of(pod)}] {line}", flush=True)
    if results and not (results[0].failure and results[0].failure.kind in ("node_lost", "task_died")):
        return results[0]
    time.sleep(2)  # For the status to tell how a pod has ended.
    now = {pod["metadata"]["uid"]: pod for pod in find("pods", selector)}
    for pod in pods:
        last = now.get(pod["metadata"]["uid"])
        if not (last and pod_status.own_exit_code(last) in (0, 1)) and (
            loss := pod_status.loss(pod_status.name_of(pod), last)
        ):
            raise loss
    if not results:
        raise CloudError("The pods ended without a result. Their logs are above.")
    return results[0]


def _await_start(selector: str, count: int, order: Object) -> list[Object]:
    patience = PendingPodPolicy(
        order["wait_for_capacity"], order["start_timeout"], lambda text: print(text, flush=True)
    )
    while len(pods := find("pods", selector)) < count or "pending" in map(pod_status.state_of, pods):
        patience.judge(find("jobs", selector), pods, find("events", "fieldSelector=type=Warning"))
        time.sleep(0.5)
    return pods


def _log(pod: Object) -> Iterator[str]:
    """To its end. A stream may stop sooner: when the log is silent or rotated, or the connection is cut."""
    name, shown, tries_left = pod["metadata"]["name"], "", 5
    while tries_left and (found := find("pods", f"fieldSelector=metadata.name={name}")):
        has_ended, before = pod_status.state_of(found[0]) != "running", shown
        tries_left -= has_ended
        query = f"container={CONTAINER}&follow=true&timestamps=true" + f"&sinceTime={quote(shown)}" * bool(shown)
        with suppress(*LINK_ERRORS), request("GET", "pods", f"/{name}/log?{query}") as answer:
            for data in answer:
                stamp, _, line = data.decode(errors="replace").partition(" ")
                if stamp[:4].isdecimal() and stamp > before and line.endswith("\n"):
                    shown = stamp
                    yield line[:-1]
            if has_ended:
                return
        time.sleep(0.5)


def report(*summaries: str) -> None:
    rows = [json.loads(each) for each in summaries]
    width = max(len(title) for title, _ in rows)
    for title, outcome in rows:
        print(f"{title:<{width}}  {' '.join(outcome.split())}")
    if failed := sum(not outcome.startswith("succeeded") for _, outcome in rows):
        sys.exit(f"{failed} of {len(rows)} failed.")


def clean(pipeline_run: str, *resources: str) -> None:
    """Returns once the pods have gone, so that the next cell has their machines to itself."""
    selector, deadline = (
        f"labelSelector={PIPELINE_RUN}={object_name(pipeline_run)}",
        time.monotonic() + PATIENCE_SECONDS,
    )
    for kind in resources:
        for each in find(kind, selector):
            call("DELETE", kind, f"/{each['metadata']['name']}", {"propagationPolicy": "Background"})
    while pods := find("pods", selector):
        if time.monotonic() > deadline:
            raise CloudError(f"The pod {pods[0]['metadata']['name']} does not end.")
        time.sleep(0.3)


def main() -> None:
    steps: dict[str, Any] = {"cell": cell, "report": report, "clean": clean}
    try:
        steps[sys.argv[1]](*sys.argv[2:])
    except LauncherError as error:
        sys.exit(f"Error: {error}")
