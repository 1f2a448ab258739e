"""Stands in for Tekton's controller, as far as exports need it: checks references, and runs steps as real pods."""

import json
import re

from tests.helpers import eventually
from tests.rigs.kubernetes import HOSTED_VOLUMES

REFERENCE = re.compile(r"\$\(((?:params|results|tasks|context)\.[^)]*)\)")


def by_kind(objects, kind):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def check_references(objects):
    """Those that the API server does not check."""
    ((name, pipeline),), (run,) = by_kind(objects, "Pipeline").items(), by_kind(objects, "PipelineRun").values()
    assert run["spec"]["pipelineRef"]["name"] == name
    assert run["spec"]["taskRunTemplate"]["serviceAccountName"] in by_kind(objects, "ServiceAccount")
    known, previous = {"context.pipelineRun.name"}, []
    for use in [*pipeline["spec"]["tasks"], *pipeline["spec"]["finally"]]:
        assert use.get("runAfter", []) == (previous if use in pipeline["spec"]["tasks"] else [])
        assert set(REFERENCE.findall(json.dumps(use))) <= known
        task = by_kind(objects, "Task")[use["taskRef"]["name"]]["spec"]
        given = {each["name"]: each["value"] for each in use["params"]}
        kinds = {key: "array" if isinstance(value, list) else "string" for key, value in given.items()}
        assert kinds == {each["name"]: each["type"] for each in task.get("params", [])}
        results = [each["name"] for each in task.get("results", [])]
        own = {f"params.{key}{'[*]' * (kind == 'array')}" for key, kind in kinds.items()}
        assert set(REFERENCE.findall(json.dumps(task))) == own | {f"results.{each}.path" for each in results}
        (step,) = task["steps"]
        assert step["image"] and [each["name"] for each in step["volumeMounts"]] == [v["name"] for v in task["volumes"]]
        for volume in task["volumes"]:
            assert fill(volume["configMap"]["name"], params(given)) in by_kind(objects, "ConfigMap")
        known |= {f"tasks.{use['name']}.results.{each}" for each in results}
        previous = [use["name"]]
    assert set(REFERENCE.findall(json.dumps(pipeline["spec"]["results"]))) <= known


def params(given):
    return {f"params.{key}{'[*]' * isinstance(value, list)}": value for key, value in given.items()}


def fill(value, known):
    if isinstance(value, dict):
        return {key: fill(each, known) for key, each in value.items()}
    if isinstance(value, list):
        spread = (known.get(each[2:-1]) if str(each).endswith("[*])") else [fill(each, known)] for each in value)
        return [item for items in spread for item in items]
    return REFERENCE.sub(lambda found: known[found[1]], value) if isinstance(value, str) else value


def run_pipeline(kubectl, objects, folder, volumes=HOSTED_VOLUMES):
    """Returns its results, and each task's phase and log. Every step gets the `volumes`, as an image would have."""
    ((name, pipeline),), (run,) = by_kind(objects, "Pipeline").items(), by_kind(objects, "PipelineRun").values()
    known, outcomes = {"context.pipelineRun.name": name}, {}
    for use in [*pipeline["spec"]["tasks"], *pipeline["spec"]["finally"]]:
        (own := folder / use["name"]).mkdir()
        own.chmod(0o777)
        task = by_kind(objects, "Task")[use["taskRef"]["name"]]["spec"]
        paths = {f"results.{each['name']}.path": f"/tekton/{each['name']}" for each in task.get("results", [])}
        task = fill(task, {**paths, **params({each["name"]: fill(each["value"], known) for each in use["params"]})})
        (step,) = task["steps"]
        (own / "script").write_text(step.pop("script"))
        (own / "script").chmod(0o755)
        for number, (_, source, path, *_) in enumerate(each.split(":") for each in [*volumes, f"host:{own}:/tekton"]):
            task["volumes"].append({"name": f"host-{number}", "hostPath": {"path": source}})
            step["volumeMounts"].append({"name": f"host-{number}", "mountPath": path, "readOnly": path != "/tekton"})
        spec = {
            "serviceAccountName": run["spec"]["taskRunTemplate"]["serviceAccountName"],
            "restartPolicy": "Never",
            "containers": [{**step, "command": ["/tekton/script"]}],
            "volumes": task["volumes"],
        }
        metadata = {"name": use["name"], "labels": {"tekton.dev/pipelineRun": name}}
        kubectl(
            "create", "-f-", stdin=json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        )
        outcomes[use["name"]] = (await_end(kubectl, f"pod/{use['name']}")[0], kubectl("logs", use["name"]))
        known.update((f"tasks.{use['name']}.results.{each.name}", each.read_text()) for each in own.iterdir())
    return {each["name"]: fill(each["value"], known) for each in pipeline["spec"]["results"]}, outcomes


def await_end(kubectl, *pods, count=1):
    """Returns their phases."""

    def phases():
        found = kubectl("get", *pods, "--no-headers", "--output=custom-columns=:.status.phase").split()
        return len(found) == count and set(found) <= {"Succeeded", "Failed"} and found

    return eventually(phases, 250)
