"""Read the errors that NVIDIA's driver has written to the kernel's log, its Xids. Needs only Python 3.6."""

import re
import subprocess
from typing import List, NamedTuple, Optional

# As AWS's GPU health check sorts them. After these, the GPU needs a reset, its machine a reboot, or it is broken.
HARDWARE = frozenset({48, 54, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158, 168})
RECOVERY_ACTION = 154
"""Its text names what the GPU needs now, which may be nothing."""

# The journal comes first, because the clock of dmesg drifts and stands still while a computer sleeps. Ubuntu lets only
# root run dmesg, but the group adm read the journal. Whoever may not read that gets no lines, and no error either.
READ_KERNEL_LOG = r"""
export LC_ALL=C PATH="$PATH:/usr/sbin:/sbin"
limit=$(command -v timeout >/dev/null && echo timeout 10)
read_log() {
  now=$1
  shift
  $limit "$@" 2>/dev/null </dev/null |
    awk -v now="$now" '/^\[? *[0-9]+\.[0-9]+/ { lines++ } /NVRM: (Xid|GPU at)/ { print }
      END { if (lines) print "launcher-kernel-clock", now; exit !lines }'
}
read -r uptime _ </proc/uptime
read_log "$(date +%s)" journalctl --dmesg --quiet --no-pager --output=short-unix ||
  read_log "$uptime" dmesg || read_log "$uptime" sudo -n dmesg || :
"""
XID = re.compile(r"(?m)^\[? *(\d+\.\d+).*?(NVRM: Xid \((?:PCI:)?([0-9a-fA-F:]+)[^)]*\): (\d+).*)")
GPU_AT = re.compile(r"NVRM: GPU at (?:PCI:)?([0-9a-fA-F:]+)\S* (GPU-[0-9a-f-]+)")


class Xid(NamedTuple):
    code: int
    bus: str
    """The GPU's PCI address, as `bus_address` gives it."""
    uuid: Optional[str]
    """The driver logs it once, before a GPU's first Xid."""
    age: float
    """How many seconds before the reading it was logged."""
    line: str

    @property
    def is_hardware(self) -> bool:
        """Whether the GPU cannot be used any more. Other Xids are a program's errors, or were handled."""
        if self.code == RECOVERY_ACTION:
            return bool(re.search(r" to 0x0*[1-9a-fA-F]", self.line))
        return self.code in HARDWARE


def bus_address(text: str) -> str:
    """Return one spelling for the kernel's `0000:3b:00` and nvidia-smi's `00000000:3B:00.0`."""
    return text.strip(" :").partition(".")[0].lower()[-10:]


def parse_xids(printed: str) -> Optional[List[Xid]]:
    """Return the Xids in the output of READ_KERNEL_LOG, oldest first, or None if the log could not be read."""
    clock = re.search(r"(?m)^launcher-kernel-clock ([\d.]+)$", printed)
    if not clock:
        return None
    uuids = {bus_address(bus): uuid for bus, uuid in GPU_AT.findall(printed)}
    return [
        Xid(int(code), bus_address(bus), uuids.get(bus_address(bus)), float(clock.group(1)) - float(logged), line)
        for logged, line, bus, code in XID.findall(printed)
    ]


def read_xids() -> Optional[List[Xid]]:
    """Return this machine's Xids since it booted, or None if its log cannot be read, as in most containers."""
    printed = subprocess.check_output(["sh", "-c", READ_KERNEL_LOG], stderr=subprocess.DEVNULL)
    return parse_xids(printed.decode(errors="replace"))
