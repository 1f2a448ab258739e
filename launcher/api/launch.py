"""`launch`, `infer` and `plan`: one job from its settings."""

from collections.abc import Mapping
from typing import Any

from typing_extensions import Unpack

from launcher.api.detach import supervise
from launcher.api.job import Job
from launcher.api.keywords import InferKeywords, LaunchKeywords, show_keywords
from launcher.api.result import Result
from launcher.concurrency import Interrupt
from launcher.display.progress import Progress
from launcher.planning.load import load_settings
from launcher.planning.plans import Plan, make_plan


@show_keywords
def launch(**settings: Unpack[LaunchKeywords]) -> Result:
    """Get or reuse the nodes, run one job and return its result. The keywords are the command line's flags.

    With `detach` it returns once the tasks run, and the result's status is `running`.
    """
    return start_job(settings)._work.wait()


@show_keywords
def infer(images: Any = None, **settings: Unpack[InferKeywords]) -> Result:
    """Measure models on Triton. The keywords are the flags of `launcher infer`; the result has `measurements`."""
    return start_job({**settings, "images": images, "workload": "triton"})._work.wait()


@show_keywords
def plan(**settings: Unpack[LaunchKeywords]) -> Plan:
    """Make every check that a launch would, and change nothing."""
    loaded = load_settings(settings)
    return make_plan(loaded, Progress(quiet=loaded.job.quiet), Interrupt())


def start_job(keywords: Mapping[str, Any]) -> Job:
    """Check the settings, then start a job without waiting for it."""
    settings = load_settings(keywords)
    progress = Progress(quiet=settings.job.quiet)
    return Job(supervise(settings, progress), progress)
