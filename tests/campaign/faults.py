"""Make a case's fault happen."""

import signal
import time

from tests.helpers import job_processes, kill_at_once

SIGNALS = {"ctrl_c": signal.SIGINT, "kill_9": signal.SIGKILL}
ERRORS = {
    "throttled": {"code": "RequestLimitExceeded", "status": 503},
    "server_error": {"code": "InternalError", "status": 500},
    "denied": {"code": "UnauthorizedOperation", "status": 403},
    "credentials_expire": {"code": "RequestExpired", "then_all": True},
}
ENDINGS = {
    "reclaimed": {"reason": "Server.SpotInstanceTermination"},
    "stopped_by_aws": {"reason": "Server.ScheduledStop", "state": "stopped"},
    "by_a_person": {"reason": "Client.UserInitiatedShutdown"},
}


def api_fault(case, pid):
    if case.fault in SIGNALS:
        effect = {"signal": SIGNALS[case.fault], "pid": pid}
    else:
        effect = ERRORS.get(case.variant, {"hang_up": True})
    return {"action": case.at, "skip": case.skip, "times": 1, "after": case.variant == "after", **effect}


def strike(trial, process):
    """Returns whether there was anything to strike."""
    case, rig = trial.case, trial.rig
    if case.fault in SIGNALS:
        process.send_signal(SIGNALS[case.fault])
        return process.returncode is None
    if case.fault == "error":
        rig.configure(faults=[ERRORS[case.variant]])
        return True
    if case.fault == "kill_task":
        tasks = [found for job in trial.jobs() for name, found in job_processes(job).items() if name != "script"]
        kill_at_once(trial.chance.choice(tasks) if tasks else [])
        return bool(tasks)
    if not (running := trial.instances("running")):
        return False
    victim = trial.chance.choice(running)["InstanceId"]
    if case.variant in ENDINGS:
        trial.ended.add(victim)
        rig.control("end", instance=victim, **ENDINGS[case.variant])
    elif case.variant == "silent":
        rig.control("set_link", instance=victim, up=False)
        time.sleep(trial.chance.uniform(0.5, 2))
        rig.control("set_link", instance=victim, up=True)
    else:
        rig.control("reboot" if case.variant == "reboot" else "drop_connections", instance=victim)
    return True
