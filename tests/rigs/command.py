"""What scripts/simulated-ec2 runs: any command, against a simulated EC2 that lasts as long as it does."""

import os
import signal
import subprocess
import sys
import tempfile

from tests.rigs.isolation import isolate

ISOLATION = {
    "namespaces": "each instance has its own namespaces, in a network with no route out",
    "closed": "the instances share this machine's files and user, in a network with no route out",
    "open": "WARNING: no isolation. The instances share this machine, and their tasks listen on all its interfaces",
}


def main():
    level = isolate()  # First, because it must come before any library starts a thread.
    from tests.rigs.simulated_ec2 import SimulatedEc2, upstream_program, why_unavailable

    program = upstream_program()
    if program and not program.is_dir():
        sys.exit(f"TF_BENCHMARKS_DIR must name a checkout of tensorflow/benchmarks, but there is no {program}.")
    if reason := why_unavailable():
        sys.exit(f"Cannot start: {reason}.")
    with SimulatedEc2() as rig:
        variables = dict(rig.environment)
        if not program:
            variables["LAUNCHER_WORKLOAD"] = "cnn"
        if "LAUNCHER_HOME" not in os.environ:  # Simulated runs stay out of the real records.
            variables["LAUNCHER_HOME"] = tempfile.mkdtemp(prefix="simulated-launcher-home-")
        own = {name for name in variables.keys() & os.environ if name.startswith("LAUNCHER_")}
        variables.update((name, os.environ[name]) for name in own - {"LAUNCHER_ADDRESS_SERVICE"})
        lacks = "GPU" if program else "GPU and no tf_cnn_benchmarks (TF_BENCHMARKS_DIR gives them one)"
        print(f"Simulated EC2: {ISOLATION[level]}.\nThey have no {lacks}, and end with the command.", file=sys.stderr)
        print(*(f"  {name}={value}" for name, value in variables.items()), sep="\n", file=sys.stderr, flush=True)
        inherited = {name: value for name, value in os.environ.items() if name != "LIMIT_TO_KEY"}
        try:
            command = subprocess.Popen(sys.argv[1:], env={**inherited, **variables})
        except OSError as error:
            sys.exit(f"Cannot run {sys.argv[1]}: {error.strerror}.")
        signal.signal(signal.SIGINT, lambda *_: None)  # The terminal sends it to the command too.
        signal.signal(signal.SIGTERM, lambda *_: command.terminate())
        exit_code = command.wait()
    sys.exit(exit_code if exit_code >= 0 else 128 - exit_code)
