"""Make a case's faults happen."""

import signal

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


def api_fault(fault, pid):
    if fault.kind in SIGNALS:
        effect = {"signal": SIGNALS[fault.kind], "pid": pid}
    else:
        effect = ERRORS.get(fault.variant, {"hang_up": True})
    return {"action": fault.at, "skip": fault.skip, "times": 1, "after": fault.variant == "after", **effect}


def strike(trial, fault, process):
    """Return whether there was anything to strike."""
    rig = trial.rig
    if fault.kind in SIGNALS:
        process.send_signal(SIGNALS[fault.kind])
        return process.returncode is None
    if fault.kind == "error":
        rig.control("add_fault", fault=ERRORS[fault.variant])
        return True
    if fault.kind == "kill_task":
        tasks = {name: found for job in trial.jobs() for name, found in job_processes(job).items() if name != "script"}
        if tasks:
            name = trial.chance.choice(sorted(tasks))
            trial.note(f"kills {name}")
            kill_at_once(tasks[name])
        return bool(tasks)
    if not (running := trial.instances("running")):
        return False
    victim = trial.chance.choice(running)
    trial.note(f"{fault.variant}: {victim}")
    if fault.variant in ENDINGS:
        rig.control("end", instance=victim, **ENDINGS[fault.variant])
        if fault.variant != "stopped_by_aws":
            trial.lose_disk(victim)
    elif fault.variant == "silent":
        rig.control("set_link", instance=victim, up=False)
        trial.later(trial.chance.uniform(0.5, 2), lambda: rig.control("set_link", instance=victim, up=True))
    else:
        rig.control("reboot" if fault.variant == "reboot" else "drop_connections", instance=victim)
    return True
