"""The launcher in a real Jupyter kernel, and the examples."""

import subprocess
import sys
import time

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

import launcher
from launcher.display.progress import LATEST_LINES, REDRAW_SECONDS
from tests.helpers import ENDLESS, REPOSITORY, eventually, job_of, job_processes, log_containing, script

EXAMPLES = REPOSITORY / "docs/examples"
OUTPUTS = ("display_data", "execute_result", "stream", "error")


class Notebook:
    """Keeps each cell's outputs as a front end does: an update replaces the output that has its id."""

    def __init__(self, manager, client):
        self.interrupt = manager.interrupt_kernel
        self.redraws = 0
        self._client = client
        self._outputs = {}
        self._displays = {}

    def begin(self, code):
        cell = self._client.execute(code, stop_on_error=False)
        self._outputs[cell] = []
        return cell

    def finish(self, cell):
        """The cell's outputs, which later updates go on changing."""
        while True:
            message = self._client.get_iopub_msg(timeout=200)
            kind, content, parent = message["msg_type"], message["content"], message["parent_header"].get("msg_id")
            display = content.get("transient", {}).get("display_id")
            if kind == "update_display_data":
                self.redraws += 1
                self._displays[display].update(content)
            elif kind in OUTPUTS and parent in self._outputs:
                self._outputs[parent].append(content)
                self._displays[display] = content
            elif content.get("execution_state") == "idle" and parent == cell:
                return self._outputs[cell]

    def run(self, code):
        return self.finish(self.begin(code))


@pytest.fixture
def notebook():
    """Name it after the provider's fixture, whose variables the kernel inherits."""
    manager, client = start_new_kernel(startup_timeout=200)
    try:
        notebook = Notebook(manager, client)
        notebook.run("import launcher")
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def text(output):
    return output["data"]["text/plain"]


@pytest.mark.slow
def test_a_flood_of_lines_is_one_small_output_that_is_seldom_redrawn(local, notebook):
    worker = [["steps", 200, 0.005], ["bytes", "chatter\n", 20000], ["say", "<script>"], ["total"]]
    began = time.monotonic()
    progress, result = notebook.run(f"launcher.launch(workload_args={script({'worker/0': worker})})")
    assert notebook.redraws <= (time.monotonic() - began) / REDRAW_SECONDS + 1
    assert text(progress).count("worker/0 | ") == LATEST_LINES
    assert all(words in text(progress) for words in ("Run default", ": succeeded", "total images/sec: 100.50"))
    assert ("<script" in progress["data"]["text/html"], "&lt;script" in progress["data"]["text/html"]) == (False, True)
    assert "<table" in result["data"]["text/html"]


@pytest.mark.slow
@pytest.mark.parametrize("quiet", [False, True])
def test_progress_and_alerts_stay_in_the_cell_that_began_the_job(local, notebook, quiet):
    gate = local / "gate"
    tasks = script({"worker/0@1": [["die"]], "worker/0@2": [["steps", 50], ["total"]]})
    activate = f"until [ -e '{gate}' ]; do sleep 0.1; done"
    (progress,) = notebook.run(f"job = launcher.Cluster().start({quiet=}, {activate=}, workload_args={tasks})")
    assert notebook.run(f"open({str(gate)!r}, 'w').close(); result = job.wait()") == []
    assert "Attempt 1 failed" in text(progress)
    assert ("total images/sec" in text(progress)) != quiet


@pytest.mark.slow
def test_an_interrupt_stops_only_the_job_that_is_waited_for(local, notebook, home):
    endless = script({"worker/0": ENDLESS})
    notebook.run(f"other = launcher.Cluster(run='other').start(workload_args={script({'worker/0': [['hang']]})})")
    log_containing(home, "worker/0", "started")
    cell = notebook.begin(f"launcher.launch(workload_args={endless})")
    log = log_containing(home, "worker/0", "images/sec")
    notebook.interrupt()
    progress, error = notebook.finish(cell)
    assert (error["ename"], ": interrupted" in text(progress)) == ("KeyboardInterrupt", True)
    assert not job_processes(job_of(log))
    assert launcher.status("default")[0].job.status == "interrupted"

    assert "succeeded" in text(notebook.run("launcher.launch()")[-1])
    other = launcher.status("other")[0].job
    assert (other.status, other.attempts, "worker/0" in job_processes(other.job)) == ("running", 1, True)
    assert "cancelled" in text(notebook.run("other.cancel()")[-1])


@pytest.mark.slow
def test_an_interrupt_on_ec2_rolls_back_new_nodes_or_says_what_still_bills(ec2, notebook, home):
    ec2.configure(pending_seconds=600)
    for call in ("launcher.launch()", "launcher.Cluster().up()"):
        cell = notebook.begin(call)
        eventually(lambda: len(ec2.instances("pending")) == 2)
        notebook.interrupt()
        progress, error = notebook.finish(cell)
        assert (error["ename"], "Rolling back the 2 nodes" in text(progress)) == ("KeyboardInterrupt", True)
        assert (ec2.instances(), ec2.own_groups()) == ([], [])

    ec2.configure(pending_seconds=0)
    cell = notebook.begin(f"launcher.launch(num_ps=0, quiet=True, workload_args={script({'worker/0': ENDLESS})})")
    log = log_containing(home, "worker/0", "images/sec")
    notebook.interrupt()
    progress, _ = notebook.finish(cell)
    assert "Still running and billing in us-east-1: 1 node" in text(progress)
    assert not job_processes(job_of(log))


def test_ipython_in_a_terminal_gets_plain_lines(local):
    program = "import ipykernel.zmqshell, launcher; launcher.plan();"
    done = subprocess.run([sys.executable, "-m", "IPython", "-c", program], capture_output=True, text=True, check=True)
    assert ("Run default" in done.stderr, "Run default" in done.stdout) == (True, False)


@pytest.mark.parametrize("name", ["quickstart", "recommend"])
def test_the_examples_are_stored_without_outputs(name):
    example = nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)
    nbformat.validate(example)
    assert not any(cell.get("outputs") or cell.get("execution_count") or cell.metadata for cell in example.cells)


@pytest.mark.slow
def test_the_example_of_recommend_shows_its_answer_with_a_chart(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    example = nbformat.read(EXAMPLES / "recommend.ipynb", as_version=4)
    # On a busy machine, sleeps are too uneven for a trial to settle or a model to fit.
    script_cell = next(cell for cell in example.cells if cell.id == "script")
    script_cell.source = script_cell.source.replace("(time.monotonic() - began)", "(0.2 + 0.01 * workers)")
    NotebookClient(example, timeout=250, startup_timeout=200).execute(cwd=tmp_path)
    page = next(cell for cell in example.cells if cell.id == "ask").outputs[-1].data["text/html"]
    assert all(part in page for part in ("within 12 h is 8 workers", "predicted", "measured", "<img"))
    assert launcher.status(provider="local") == []


@pytest.mark.slow
def test_the_quickstart_trains_and_leaves_nothing_running(home, tmp_path):
    quickstart = nbformat.read(EXAMPLES / "quickstart.ipynb", as_version=4)
    checks = """
        assert result.status == "succeeded" and result.images_per_sec > 0
        last = steps[steps.step == 50].set_index("task").images_per_sec
        assert last.to_dict() == {task.name: task.images_per_sec for task in result.tasks if task.images_per_sec}
        assert len(last) == 2 and steps.loss.notna().all()
    """
    quickstart.cells.append(nbformat.v4.new_code_cell(checks))
    NotebookClient(quickstart, timeout=250, startup_timeout=200).execute(cwd=tmp_path)
    outputs = {cell.id: cell.get("outputs") for cell in quickstart.cells}
    (progress,) = outputs["start"]
    assert ": succeeded" in text(progress)
    assert all("<table" in outputs[cell][-1].data["text/html"] for cell in ("up", "wait", "steps", "again"))
    jobs = [folder.name for folder in home.glob("runs/*/*") if folder.is_dir()]
    assert (len(jobs), any(map(job_processes, jobs)), launcher.status(provider="local")) == (1, False, [])


def test_the_examples_plan_without_a_warning(bare_ec2, monkeypatch, capsys):
    monkeypatch.delenv("LAUNCHER_DEVICE")
    assert launcher.plan(config=EXAMPLES / "timm.yaml", quiet=True).gpus == 8
    plan = launcher.plan(config=EXAMPLES / "imagenet-64gpu.yaml", quiet=True)
    assert (plan.gpus, [request["MaxCount"] for request in plan.requests]) == (64, [8, 4])
    assert plan.ps_ceiling > 30000
    assert all(flag in plan.commands["worker/7"] for flag in ("--model=resnet50", "--num_gpus=8", "--batch_size=64"))
    assert capsys.readouterr().err == ""
