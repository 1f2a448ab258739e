"""The steps of an exported Tekton pipeline. They call the API server themselves, so they need no image but the job's.

cell MANIFESTS IMAGE PIPELINE_RUN THROUGHPUT_FILE SUMMARY_FILE
report SUMMARY...
clean PIPELINE_RUN
"""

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
from pathlib import Path
from typing import Any

from launcher.errors import CloudError, LauncherError
from launcher.providers.kubernetes import troubles
from launcher.providers.kubernetes.manifests import GROUPS, NAME, Object, object_name
from launcher.records.result import RESULT_MARK, Result, parse_result, rate_name, results_in_log

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PIPELINE_RUN = "launcher/pipeline-run"
ROOM_SECONDS = 10
LONGEST_SUMMARY = 600
"""All results of a Task share 4,096 bytes."""


def call(method: str, kind: str, rest: str = "", body: Object | None = None) -> Any:
    """The open answer."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    root = f"https://{host}:{port}/{'apis' if '/' in GROUPS[kind] else 'api'}/{GROUPS[kind]}"
    url = f"{root}/namespaces/{(ACCOUNT / 'namespace').read_text()}/{kind}{rest}"
    headers = {"Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}", "Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers, method=method)
    trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"))
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({}), trust).open(request)
    except urllib.error.HTTPError as error:
        raise CloudError(f"{method} {kind}: {error.read().decode(errors='replace')}") from error


def find(kind: str, query: str) -> list[Object]:
    with call("GET", kind, f"?{query}") as answer:
        return list(json.load(answer)["items"] or [])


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
    clean(pipeline_run)
    outcome = f"failed ({result.failure.kind}): {result.failure.message}" if result.failure else result.status
    if result.images_per_sec:
        outcome += f", {result.images_per_sec} {rate_name(result)}"
    Path(throughput_file).write_text(json.dumps(result.images_per_sec))
    Path(summary_file).write_text(json.dumps([order["title"][:LONGEST_SUMMARY], outcome[:LONGEST_SUMMARY]]))


def _run(order: Object, image: str, pipeline_run: str) -> Result:
    selector, made = f"labelSelector={NAME}={order['name']}", set()
    jobs = [each for each in order["objects"] if each["kind"] == "Job"]
    for job in jobs:
        job["spec"]["template"]["spec"]["containers"][0]["image"] = image
        job["spec"]["template"]["metadata"]["labels"][PIPELINE_RUN] = object_name(pipeline_run)
    for each in order["objects"]:
        each["metadata"]["labels"][PIPELINE_RUN] = object_name(pipeline_run)
        with call("POST", f"{each['kind'].lower()}s", body=each) as answer:
            made.add(json.load(answer)["metadata"]["uid"])
    pods = _await_start(selector, made, sum(job["spec"]["completions"] for job in jobs), order)
    first = next(pod for pod in pods if troubles.name_of(pod) == order["first"])
    results: list[Result] = []
    for pod in [first, *(each for each in pods if each is not first)]:
        with suppress(CloudError):
            for line in _log(pod):
                results += results_in_log(line)
                if RESULT_MARK not in line:
                    print(f"[{troubles.name_of(pod)}] {line}", flush=True)
    if results and not (results[0].failure and results[0].failure.kind in ("node_lost", "task_died")):
        return results[0]
    time.sleep(2)  # For the status to tell how a pod has ended.
    now = {pod["metadata"]["uid"]: pod for pod in find("pods", selector)}
    losses = filter(None, (troubles.loss(troubles.name_of(pod), now.get(pod["metadata"]["uid"])) for pod in pods))
    if cause := next((loss for loss in losses if "(Error)" not in str(loss)), None):
        raise cause
    if not results:
        raise CloudError("The pods ended without a result. Their logs are above.")
    return results[0]


def _await_start(selector: str, jobs: set[str], count: int, order: Object) -> list[Object]:
    began, patience = time.monotonic(), max(order["wait_for_capacity"] * 60, ROOM_SECONDS)
    while True:
        pods, waited = find("pods", selector), time.monotonic() - began
        if len(pods) == count and all(troubles.state_of(pod) != "pending" for pod in pods):
            return pods
        for pod in pods:
            if error := troubles.cannot_start(pod) or (troubles.no_room(pod) if waited > patience else None):
                raise error
        ours = jobs | {pod["metadata"]["uid"] for pod in pods}
        for event in find("events", "fieldSelector=type=Warning"):
            if event["involvedObject"].get("uid") in ours and troubles.is_fatal(event):
                raise CloudError(troubles.describe_event(event))
        if waited > patience + order["start_timeout"]:
            raise CloudError("The pods did not start. If their image is just slow to pull, raise --start_timeout.")
        time.sleep(0.5)


def _log(pod: Object) -> Iterator[str]:
    """To its end. A stream may stop sooner, when the log is rotated or the connection is cut."""
    name, seen = pod["metadata"]["name"], ""
    while True:
        is_last = all(
            troubles.state_of(each) != "running" for each in find("pods", f"fieldSelector=metadata.name={name}")
        )
        shown = seen
        with suppress(OSError), call("GET", "pods", f"/{name}/log?follow=true&timestamps=true") as answer:
            for data in answer:
                seen, _, line = data.decode(errors="replace").rstrip("\n").partition(" ")
                if seen > shown:
                    yield line
        if is_last:
            return
        time.sleep(0.3)


def report(*summaries: str) -> None:
    rows = [json.loads(each) for each in summaries]
    width = max(len(title) for title, _ in rows)
    for title, outcome in rows:
        print(f"{title:<{width}}  {' '.join(outcome.split())}")
    if failed := sum(not outcome.startswith("succeeded") for _, outcome in rows):
        sys.exit(f"{failed} of {len(rows)} failed.")


def clean(pipeline_run: str) -> None:
    """Returns once the pods have gone, so that the next cell has their machines to itself."""
    selector, deadline = f"labelSelector={PIPELINE_RUN}={object_name(pipeline_run)}", time.monotonic() + 120
    for kind in ("jobs", "services"):
        for each in find(kind, selector):
            call("DELETE", kind, f"/{each['metadata']['name']}", {"propagationPolicy": "Background"}).close()
    while pods := find("pods", selector):
        if time.monotonic() > deadline:
            raise CloudError(f"The pod {pods[0]['metadata']['name']} does not end.")
        time.sleep(0.3)


def main() -> None:
    steps: dict[str, Any] = {"cell": cell, "report": report, "clean": clean}
    try:
        steps[sys.argv[1]](*sys.argv[2:])
    except (LauncherError, OSError) as error:
        sys.exit(f"Error: {error}")
