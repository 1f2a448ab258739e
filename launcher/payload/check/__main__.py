"""Run the measurements in order. Each ends by a fixed time, so that no peer and no fault can prolong the check."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import time
import traceback
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from . import devices, hardware, looks
from .peers import Peers
from .records import emit

# In seconds after the start.
MET, FIRST_LOOK, SECOND_LOOK, DEVICES, STUCK = 15, 24, 31, 41, 43
HEARTBEAT_SECONDS = 2


def parse_flags() -> Namespace:
    parser = ArgumentParser()
    parser.add_argument("--addresses", type=lambda text: text.split(","), help="HOST:PORT of each node")
    parser.add_argument("--meet_at", type=lambda text: text.split(","), help="each worker's, for the all-reduce")
    for name in ("index", "gpus", "efa_interfaces", "in_container", "device", "ranks"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("baseline_gbit", "until"):
        parser.add_argument(f"--{name}", type=float)
    for name in ("instance_store", "kernel_log", "framework"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--confined", type=int, help="whether TensorFlow's server is tied to the node's interface")
    return parser.parse_args()


class NodeCheck:
    def __init__(self, flags: Namespace) -> None:
        self.began = time.monotonic()
        self.doing = "starting"
        self._flags = flags
        self._peers = Peers(flags.addresses, flags.index, os.environ["LAUNCHER_CHECK_TOKEN"])
        self._framework = self._peers.status["framework"] = devices.find_framework(flags.gpus)

    def run(self) -> None:
        flags = self._flags
        expected = {name: getattr(flags, name) for name in ("gpus", "efa_interfaces", "baseline_gbit", "in_container")}
        emit("node", host=flags.addresses[flags.index].rpartition(":")[0], framework=self._framework, **expected)
        if len(flags.addresses) > 1:
            self._peers.serve()
        describing = threading.Thread(target=hardware.describe, args=[flags], daemon=True)
        describing.start()
        self.doing = "measuring its disks"
        looks.read_gauges(self._peers, self._disks())
        self.doing = "measuring its links"
        no_all_reduce = self._measure_with_peers()
        self.doing = "asking its GPUs' driver"
        describing.join()
        self.doing = "measuring its devices"
        if self._framework:
            self._measure_devices(no_all_reduce)
        emit("done")

    def _disks(self) -> dict[str, str]:
        store = self._flags.instance_store
        has_store = os.path.ismount(store) and os.access(store, os.W_OK)
        return {"home": str(hardware.FOLDER), **({"instance store": store} if has_store else {})}

    def _measure_with_peers(self) -> str | None:
        """Take both looks. Return why there can be no all-reduce, if the neighbours show that."""
        peers, index, count = self._peers, self._flags.index, len(self._flags.addresses)
        neighbours = sorted(set(looks.partners(index, count, looks.NEIGHBOUR_ROUNDS)))
        met, silent = looks.await_stage(peers, neighbours, 0, self.began + MET)
        for partner in looks.partners(index, count, looks.ROUNDS):
            if index < partner and partner in met and time.monotonic() < self.began + FIRST_LOOK:
                peers.test_link(partner)
        statuses, lost = looks.await_stage(peers, list(met), 1, self.began + FIRST_LOOK)
        looks.look_again(peers, statuses, self.began + SECOND_LOOK - 2)
        late, silent = looks.await_stage(peers, list(silent), 0, until=0)
        emit("reached", peers=[*met, *late], errors=list(silent.items()))
        looks.await_stage(peers, list(statuses), 2, self.began + SECOND_LOOK)
        workers = range(len(self._flags.meet_at))
        if any(peer in workers for peer in (*silent, *lost)):
            return "some workers cannot reach each other"
        if any(status["framework"] != self._framework for peer, status in met.items() if peer in workers):
            return "the workers do not all have the same framework"
        return None

    def _measure_devices(self, no_all_reduce: str | None) -> None:
        flags, until = self._flags, self.began + DEVICES
        is_worker = flags.index < len(flags.meet_at)
        ranks = len(flags.meet_at) * max(flags.gpus, 1) if is_worker and not no_all_reduce else 1
        if is_worker and no_all_reduce:
            emit("no_all_reduce", why=no_all_reduce)
        argv = [*sys.argv, f"--framework={self._framework}", f"--ranks={ranks}"]
        argv.append(f"--until={time.time() + until - time.monotonic()}")
        if self._framework == "tensorflow" and flags.confined:
            argv[:0] = [str(Path(sys.argv[0]).with_name("confine.py")), flags.addresses[flags.index].rpartition(":")[0]]
        count = max(flags.gpus, 1) if self._framework == "torch" else 1
        before = hardware.efa_bytes()
        children = [subprocess.Popen([sys.executable, *argv, f"--device={device}"]) for device in range(count)]
        for device, child in enumerate(children):
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(until - time.monotonic(), 0))
            emit("device_exit", device=device, exit_code=child.returncode)
            child.kill()
        emit("efa", before=before, after=hardware.efa_bytes())


def main() -> None:
    flags = parse_flags()
    if flags.framework:
        devices.measure(flags)
    check = NodeCheck(flags)

    def work() -> None:
        try:
            check.run()
        except Exception:
            traceback.print_exc()
            os._exit(1)

    # This thread only watches, since the other may get stuck in a disk or a driver.
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    while worker.is_alive() and time.monotonic() < check.began + STUCK:
        worker.join(HEARTBEAT_SECONDS)
        emit("heartbeat", doing=check.doing)
    os._exit(0)
