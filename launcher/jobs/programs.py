"""The programs that a job's folder gets on every node."""

from importlib.resources import files as package_files

from launcher.jobs.checkpoints.program import program_files
from launcher.planning.plans import Plan, task_environment
from launcher.remote.container import container_files
from launcher.remote.files import archive_of

PROGRAMS = (
    *("closed_pipes.sh", "confine.py", "hardware.py", "hardware.sh", "nccl_log.sh", "run_command.sh", "s3.py"),
    *("dump_stacks.py", "ranks.py", "sampler.py", "stack_samples.py"),
)
"""The files of payload/ that every job has."""


def job_programs(plan: Plan) -> bytes:
    """Return them with the workload's own files, as a tar archive."""
    payload, preparation = package_files("launcher").joinpath("payload"), plan.workload.preparation()
    programs = {name: (payload / name).read_bytes() for name in PROGRAMS}
    programs["hook/sitecustomize.py"] = (payload / "site_hook.py").read_bytes()
    if preparation.checkpoint_nodes:
        programs.update(program_files())
    if task_environment(plan).container:
        programs.update(container_files())
    return archive_of({**preparation.files, **programs})
