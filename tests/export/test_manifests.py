"""What is printed. test_on_a_cluster.py runs it."""

import base64
import io
import json
import os
import subprocess
import sys
import zipfile

import pytest
import yaml

from launcher.errors import CloudError
from launcher.export import pipeline_steps
from launcher.export.bundle import LARGEST_KIB
from tests.helpers import REPOSITORY, cli, install_program
from tests.rigs import tekton


def export(*words):
    done = cli("export", *words, "--image=registry.example/bench:1")
    assert done.returncode == 0, done.stderr
    return list(yaml.safe_load_all(done.stdout))


def job_objects(kind, objects):
    if kind == "kubernetes":
        return objects
    maps = (config_map["data"] for config_map in tekton.by_kind(objects, "ConfigMap").values())
    return next(json.loads(data["cell.json"])["objects"] for data in maps if "cell.json" in data)


def pod_specs(objects):
    jobs = (item["spec"] for item in objects if item["kind"] == "Job")
    return {job["template"]["metadata"]["labels"]["launcher/role"]: job["template"]["spec"] for job in jobs}


def test_each_role_asks_for_what_it_uses():
    pods = pod_specs(
        export(
            *("kubernetes", "--num_workers=2", "--num_gpus=4", "--gpu_resource=nvidia.com/mig-1g.5gb", "--cpu=8"),
            *("--memory=64Gi", "--ps_memory=4Gi", "--node_selector=pool=a", "--pull_secret=login"),
            *("--toleration=gpu", "--toleration=team=ml:NoSchedule", "--volume=pvc:imagenet:/data:ro"),
        )
    )
    assert {role: pod["containers"][0]["resources"] for role, pod in pods.items()} == {
        "worker": {"requests": {"cpu": "8"}, "limits": {"memory": "64Gi", "nvidia.com/mig-1g.5gb": 4}},
        "ps": {"requests": {"cpu": "8"}, "limits": {"memory": "4Gi"}},
    }
    for pod in pods.values():
        assert (pod["nodeSelector"], pod["imagePullSecrets"]) == ({"pool": "a"}, [{"name": "login"}])
        assert pod["tolerations"] == [
            {"key": "gpu", "operator": "Exists"},
            {"key": "team", "operator": "Equal", "value": "ml", "effect": "NoSchedule"},
        ]
        assert {"name": "volume-2", "persistentVolumeClaim": {"claimName": "imagenet"}} in pod["volumes"]
        assert {"name": "volume-2", "mountPath": "/data", "readOnly": True} in pod["containers"][0]["volumeMounts"]


def test_another_upload_gives_other_names(tmp_path):
    names = []
    for text in ("print(1)", "print(1)", "print(2)"):
        (tmp_path / "train.py").write_text(text)
        names.append(export("kubernetes", "--command=true", f"--upload={tmp_path}/train.py")[0]["metadata"]["name"])
    assert names[0] == names[1] != names[2]


def test_no_secret_is_printed():
    done = cli("export", "kubernetes", "--image=x", "--command=true", "--env=TOKEN=hunter2")
    assert "hunter2" not in done.stdout + done.stderr
    assert "secretKeyRef" in done.stdout and "--from-literal=TOKEN=VALUE" in done.stderr


def test_what_needs_the_launcher_is_refused_by_name(tmp_path):
    (tmp_path / "large").write_bytes(os.urandom(200_000))
    for flag, words in [
        ("--download=out", "cannot do download"),
        ("--batch_size=auto", "batch_size=auto"),
        (f"--upload={tmp_path}/large", "too large"),
        ("--provider=ec2", "Leave out --provider=ec2"),
    ]:
        done = cli("export", "kubernetes", "--image=x", flag)
        assert (done.returncode, done.stdout) == (2, "") and words in done.stderr


def test_a_workloads_program_is_exported_unchanged_because_its_revision_is_its_digest():
    archive = base64.b64decode(export("kubernetes", "--workload=cnn")[-1]["binaryData"]["programs.zip"])
    name = "launcher/payload/cnn/training.py"
    assert zipfile.ZipFile(io.BytesIO(archive)).read(name) == (REPOSITORY / name).read_bytes()


@pytest.mark.parametrize("flag", ["--workload=tf_cnn_benchmarks", "--workload=cnn", "--command=true"])
def test_the_archive_needs_nothing_but_python_and_leaves_room_for_uploads(tmp_path, flag):
    objects = export("kubernetes", flag)
    archive = base64.b64decode(objects[-1]["binaryData"]["programs.zip"])
    assert len(archive) < (LARGEST_KIB - 40) * 1024
    (tmp_path / "a.zip").write_bytes(archive)
    assert "launcher/payload/closed_pipes.sh" in zipfile.ZipFile(tmp_path / "a.zip").namelist()
    order = pod_specs(objects)["worker"]["containers"][0]["env"][0]["value"].replace("$$", "$")
    program = f"""if True:
        import json, sys
        sys.path.insert(0, "a.zip")
        from launcher.export.in_pod import Pod
        workload = Pod(json.loads({order!r}))._workload
        workload.preparation(), workload.reader("worker/0").feed("Hello")
    """
    env = {"JOB_COMPLETION_INDEX": "0", "POD_IP": "127.0.0.1"}
    subprocess.run([sys.executable, "-I", "-S", "-c", program], cwd=tmp_path, env=env, check=True)
    words = [sys.executable, "-I", "-S", "a.zip", "pipeline_steps", "report", '["a", "succeeded, 5 images/sec"]']
    assert subprocess.check_output(words, cwd=tmp_path, text=True) == "a  succeeded, 5 images/sec\n"


@pytest.mark.parametrize("build", [[], ["--builder_image=builder"]])
def test_a_pipeline_has_gpus_only_in_the_cells_that_use_them(tmp_path, build):
    (tmp_path / "sweep.yaml").write_text("matrix: {device: [cpu, gpu]}\n")
    objects = export("tekton", f"--sweep={tmp_path}/sweep.yaml", *build)
    tekton.check_references(objects)
    assert "nvidia.com" not in json.dumps(tekton.by_kind(objects, "Task"))
    maps = [config_map["data"] for config_map in tekton.by_kind(objects, "ConfigMap").values()]
    cells = [json.loads(data["cell.json"]) for data in maps if "cell.json" in data]
    limits = {
        cell["title"]: pod_specs(cell["objects"])["worker"]["containers"][0]["resources"]["limits"] for cell in cells
    }
    assert limits == {"device=cpu": {}, "device=gpu": {"nvidia.com/gpu": 1}}


def test_a_command_is_exported_on_one_to_three_gpus():
    objects = export("tekton", "--command=torchrun train.py", "--max_gpus=3")
    tekton.check_references(objects)
    maps = [config_map["data"] for config_map in tekton.by_kind(objects, "ConfigMap").values()]
    pods = [pod_specs(json.loads(data["cell.json"])["objects"])["worker"] for data in maps if "cell.json" in data]
    assert [pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] for pod in pods] == [3, 2, 1]


def test_the_build_step_gets_its_options_as_text_and_hands_on_the_digest(tmp_path):
    script = "echo $HOME $$ '$(params.x)' $(results.image.path) $(CONTEXT) $(steps.a.results.b)\necho done"
    (tmp_path / "extra.sh").write_text(script)
    objects = export("tekton", "--builder_image=builder", "--num_gpus=1", f"--extra_script={tmp_path}/extra.sh")
    tekton.check_references(objects)
    (context,) = (item["data"] for item in objects if "Dockerfile" in item.get("data", {}))
    for name, text in context.items():
        (tmp_path / "context").mkdir(exist_ok=True)
        (tmp_path / "context" / name).write_text(text)
    buildah = f"""echo "$@" >>{tmp_path}/calls; for last; do :; done
        if [ "$1" = build ]; then ls "$last" >>{tmp_path}/calls; else printf sha256:abc >"$3"; fi"""
    install_program(tmp_path / "bin", "buildah", buildah)
    (step,) = next(task for name, task in tekton.by_kind(objects, "Task").items() if "-build" in name)["spec"]["steps"]
    arguments = tekton.step_arguments(step, {"results.image.path": "result"})
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "CONTEXT": "context", "TMPDIR": str(tmp_path)}
    subprocess.run(["sh", "-c", step["script"], "script", *arguments], cwd=tmp_path, env=env, check=True)
    assert (tmp_path / "result").read_text() == "registry.example/bench@sha256:abc"
    for words in ("--tag registry.example/bench:1", "ACCELERATOR=nvidia", f"EXTRA_SCRIPT={script}", "Dockerfile"):
        assert words in (tmp_path / "calls").read_text()
    (pipeline,) = tekton.by_kind(objects, "Pipeline").values()
    assert {"name": "image", "value": "$(tasks.build.results.image)"} in pipeline["spec"]["tasks"][1]["params"]


@pytest.mark.parametrize(
    ("build", "ignored"), [([], ["base_ami", "tensorflow_version"]), (["--builder_image=builder"], ["base_ami"])]
)
def test_only_what_a_pipeline_does_not_use_is_called_ignored(build, ignored):
    done = cli("export", "tekton", "--image=r.example/a", "--tensorflow_version=2.19.1", "--base_ami=ami-1", *build)
    note = next(line for line in done.stderr.splitlines() if line.startswith("Ignored"))
    assert [name for name in ("base_ami", "tensorflow_version") if name in note] == ignored
    assert ("TENSORFLOW_VERSION=2.19.1" in done.stdout) == bool(build)


@pytest.mark.slow
def test_another_recipe_gives_other_names_and_cells_cannot_differ_in_it(tmp_path):
    first, second = (export("tekton", "--builder_image=b", f"--extra_script={text}")[-1] for text in ("true", "false"))
    assert first["metadata"]["name"] != second["metadata"]["name"]
    (tmp_path / "sweep.yaml").write_text("matrix: {tensorflow_version: [2.19.1, 2.20.0]}\n")
    done = cli("export", "tekton", "--image=r.example/a", "--builder_image=b", f"--sweep={tmp_path}/sweep.yaml")
    assert done.returncode == 2 and "one image, but the cells differ in tensorflow_version" in done.stderr


def test_a_cells_summary_reaches_the_report_as_text_and_fits_a_result(tmp_path, monkeypatch, capsys):
    text = "echo $$ $(NVIDIA_VISIBLE_DEVICES) $(params.image) 5%41"

    def fail(*_):
        raise CloudError(text + "é<" * 1000)

    monkeypatch.setattr(pipeline_steps, "_run", fail)
    monkeypatch.setattr(pipeline_steps, "clean", lambda *_: None)
    objects = export("tekton", "--command=true")
    (order,) = (json.loads(item["data"]["cell.json"]) for item in objects if "cell.json" in item.get("data", {}))
    (tmp_path / "cell.json").write_text(json.dumps({**order, "title": text + "é<" * 1000}))
    pipeline_steps.cell(tmp_path / "cell.json", "image", "run", tmp_path / "throughput", tmp_path / "summary")
    summary = (tmp_path / "summary").read_text()
    assert len(json.dumps(summary)) < 3000
    (step,) = next(task for name, task in tekton.by_kind(objects, "Task").items() if "-report" in name)["spec"]["steps"]
    _, *summaries = tekton.step_arguments(step, {"params.summaries[*]": [summary]})
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1 of 1 failed"):
        pipeline_steps.report(*summaries)
    assert capsys.readouterr().out.count(text) == 2


@pytest.mark.parametrize("kind", ["kubernetes", "tekton"])
def test_labels_are_on_the_jobs_and_their_pods_and_select_nothing(kind):
    labels = {"kueue.x-k8s.io/queue-name": "gpus", "team": ""}
    flags = [f"--label={key}={value}" for key, value in labels.items()]
    printed = export(kind, "--num_workers=2", "--runtime_class=nvidia", *flags)
    objects = job_objects(kind, printed)
    jobs = tekton.by_kind(objects, "Job").values()
    for item in [*objects[:4], *(job["spec"]["template"] for job in jobs)]:
        assert labels.items() <= item["metadata"]["labels"].items()
    assert [pod["runtimeClassName"] for pod in pod_specs(objects).values()] == ["nvidia"] * 2
    assert "team" not in json.dumps([item["spec"] for item in objects[:2]])
    # Tekton would hand the label on to its steps' pods, which would then wait in the queue too.
    assert "kueue" not in json.dumps([item for item in printed if "tekton" in item["apiVersion"]])
