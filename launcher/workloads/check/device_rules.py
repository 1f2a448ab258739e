"""Judge the GPUs by their count, their ECC errors and their Xids, and every device by its matrix product."""

import re
from collections import defaultdict
from statistics import median_high

from launcher.payload.xids import bus_address, parse_xids
from launcher.remote.shell import shell_exit_code
from launcher.telemetry.gpu_queries import read_listing
from launcher.telemetry.gpu_tools import Gpu, parse_gpus
from launcher.telemetry.samples import hardware
from launcher.types import plural
from launcher.workloads.check.log import CheckLog
from launcher.workloads.check.node_rules import description
from launcher.workloads.check.outcome import Outcome, rounded
from launcher.workloads.logs import describe_exit
from launcher.workloads.rates import peak_tflops

ECC_QUERY = "nvidia-smi --query-gpu=pci.bus_id,uuid,ecc.errors.uncorrected.volatile.total --format=csv"
ECC_ROW = re.compile(r"([\dA-Fa-f:]+\.\d), (GPU-[\w-]+), (\d*)")
FRAMEWORKS = {"torch": "PyTorch", "tensorflow": "TensorFlow"}
NO_FRAMEWORK = "there is neither PyTorch nor TensorFlow in the Python that --python or --activate chooses"
SLOW_GPU_SHARE, SLOW_CPU_SHARE = 0.7, 0.33
"""Of the usual rate of the same model. A core runs at half its speed while its other hyperthread is busy."""
LEAST_OF_PEAK, LEAST_OF_PEAK_IF_CAPPED = 0.4, 0.2
"""The best product reaches about 0.8 of the peak, and far less on the cards that a low power limit holds back."""
LARGE_GPU = re.compile(r"\b(A100|H[12]00|B200)\b(?!.*(PCIe|NVL))")
VIRTUAL_GPU = re.compile(r"GRID|-\d+[A-Z]$")
IN_USE_PERCENT = 10
HARDWARE_ERROR = re.compile(r"uncorrectable|fallen off|launch failure|unknown error")
ENOUGH_SECONDS = 20
"""A step that had this long and did not finish hangs."""
OLD_XID_SECONDS = 24 * 3600


def judge_devices(outcome: Outcome) -> None:
    for log in outcome.logs:
        devices = range(log.last("node").get("gpus") or 1)
        rates = [rounded(log.last("matmul", device=device).get("tflops")) for device in devices]
        outcome.figures[log.node] |= {"matmul_tflops": rates, "gpus": None, "ecc_errors": None, "xids": None}
    for log in outcome.logs:
        if log.find("gpus"):
            _judge_count(outcome, log)
            _judge_ecc(outcome, log)
            _judge_xids(outcome, log)
        if log.find("node", framework=None):
            outcome.skip("The matrix product", NO_FRAMEWORK, log.node)
        elif log.node not in outcome.states:
            _explain_missing_rates(outcome, log)
    if not any(log.last("node").get("gpus") for log in outcome.logs):
        outcome.skip("GPU count, ECC and Xid errors", "no GPU is in use")
    _compare_counts(outcome)
    _judge_rates(outcome)


def _used_gpus(log: CheckLog) -> list[Gpu]:
    """Return the GPUs that the check used, in the order of its devices, as far as they are known."""
    if not (described := description(log)):
        return []
    listed = {gpu.number: gpu for gpu in parse_gpus(described["gpus"])}
    used = hardware(described, log.last("node")["gpus"])["gpus"]
    return [listed[gpu["number"]]._replace(name=gpu["name"]) for gpu in used]


def _listed_gpus(log: CheckLog) -> tuple[list[Gpu], str | None]:
    return read_listing(log.last("gpus").get("listing", "").encode())


def _all_multiply(outcome: Outcome, log: CheckLog) -> bool:
    return all(outcome.figures[log.node]["matmul_tflops"])


def _judge_count(outcome: Outcome, log: CheckLog) -> None:
    wanted, (listed, problem) = log.last("node")["gpus"], _listed_gpus(log)
    if not (listed or problem) and (log.last("gpus")["has_driver"] or _all_multiply(outcome, log)):
        outcome.skip("GPU count", "there is no nvidia-smi, rocm-smi or amd-smi", log.node)
        return
    outcome.figures[log.node]["gpus"] = len(listed)
    if len(listed) < wanted and not _all_multiply(outcome, log):  # One GPU may have several MIG slices.
        why = f" ({problem})" if problem else "" if listed else ", and has no GPU driver"
        message = f"{log.node} lists {len(listed)} of the {plural(wanted, 'GPU')} that it should have{why}."
        outcome.blame(log.node, "missing_gpu", message)


def _compare_counts(outcome: Outcome) -> None:
    """No type says how many GPUs a user's own machine should have, but machines that are otherwise alike do."""
    groups: dict[tuple[object, ...], dict[str, int]] = defaultdict(dict)
    for log in outcome.logs:
        if (listed := _listed_gpus(log)[0]) and not log.last("node")["in_container"]:
            machine = description(log)
            groups[listed[0].name, machine.get("cpu"), machine.get("cores")][log.node] = len(listed)
    for counts in groups.values():
        usual = median_high(counts.values())
        for node, count in counts.items():
            if count < usual and node not in outcome.states:
                outcome.blame(node, "missing_gpu", f"{node} lists {plural(count, 'GPU')}, and its peers have {usual}.")


def _judge_ecc(outcome: Outcome, log: CheckLog) -> None:
    used = {gpu.uuid for gpu in _used_gpus(log)}
    rows = ECC_ROW.findall(log.last("gpus")["ecc"])
    counts = {uuid: int(count) for _, uuid, count in rows if count and (uuid in used or not used)}
    if not counts:
        outcome.skip("ECC errors", "nvidia-smi does not count them for these GPUs", log.node)
        return
    outcome.figures[log.node]["ecc_errors"] = sum(counts.values())
    for uuid, count in counts.items():
        if count:
            errors = plural(count, "uncorrected ECC error")
            outcome.blame(log.node, "ecc_error", f"{uuid} of {log.node} has had {errors} since it was last reset.")


def _judge_xids(outcome: Outcome, log: CheckLog) -> None:
    xids = parse_xids(log.last("kernel_log").get("text", ""))
    if xids is None:
        outcome.skip("Xid errors", "the kernel's log cannot be read", log.node)
        return
    used = {gpu.uuid for gpu in _used_gpus(log)}
    uuids = {bus_address(bus): uuid for bus, uuid, _ in ECC_ROW.findall(log.last("gpus")["ecc"])}
    # A GPU that has left the bus is not listed, but neither is one that belongs to another container.
    counts_unlisted = not log.last("node")["in_container"] or len(uuids) < log.last("node")["gpus"]
    own = [xid for xid in xids if (uuids[xid.bus] in used or not used if xid.bus in uuids else counts_unlisted)]
    outcome.figures[log.node]["xids"] = sorted({xid.code for xid in own})
    # A GPU that works a day after an error has been reset.
    faults = [xid for xid in own if xid.is_hardware and (xid.age < OLD_XID_SECONDS or not _all_multiply(outcome, log))]
    if faults:
        message = f"{log.node} has a faulty GPU: its kernel logged Xid {faults[-1].code} ({faults[-1].line})."
        outcome.blame(log.node, "xid_error", message)


def _explain_missing_rates(outcome: Outcome, log: CheckLog) -> None:
    """Blame a GPU that fails where others work. What fails everywhere is the installation's fault."""
    node = log.last("node")
    framework, rates = FRAMEWORKS[node["framework"]], outcome.figures[log.node]["matmul_tflops"]
    for device in (device for device, rate in enumerate(rates) if not rate):
        process = {"device": device} if node["framework"] == "torch" else {}  # TensorFlow has one for all devices.
        begun, failed = log.last("matmul_begun", device=device), log.last("device_error", **process)
        exit_code = log.last("device_exit", **process).get("exit_code")
        if failed:
            why = f"{framework} failed ({failed['error']})"
            works_elsewhere = any(other.find("matmul") and other.last("node")["gpus"] for other in outcome.logs)
            is_fault = HARDWARE_ERROR.search(why) or (works_elsewhere and not re.search("(?i)memory|OOM|busy", why))
        elif exit_code is None:
            why = f"{framework} did not {'finish' if begun else 'load'} within the check's time"
            is_fault = begun.get("seconds_left", 0) >= ENOUGH_SECONDS and any(rates)
        else:
            why, is_fault = f"{framework} {describe_exit(shell_exit_code(exit_code))}", False
        if node["gpus"] and begun and is_fault:
            outcome.blame(log.node, "gpu_error", f"GPU {device} of {log.node} cannot multiply matrices: {why}.")
        else:
            outcome.skip("The matrix product", why, log.node)


def _judge_rates(outcome: Outcome) -> None:
    """Compare each device with the others of its model and framework, and a GPU also with its data sheet."""
    groups: dict[tuple[str, str, bool], list[tuple[str, int, float]]] = defaultdict(list)
    for log in outcome.logs:
        node, gpus = log.last("node"), dict(enumerate(_used_gpus(log) if log.find("gpus") else []))
        for device, rate in enumerate(outcome.figures[log.node]["matmul_tflops"]):
            gpu = gpus.get(device)
            if gpu and (gpu.is_split or (gpu.utilisation or 0) > IN_USE_PERCENT):
                outcome.skip("Judging a GPU's speed", "it is split, or another program uses it", log.node)
            elif rate and (model := (gpu and gpu.name) if node["gpus"] else description(log).get("cpu")):
                groups[model, node["framework"], bool(node["gpus"])].append((log.node, device, rate))
    for (model, _, is_gpu), devices in groups.items():
        usual = median_high(rate for _, _, rate in devices)
        peak = peak_tflops(model) if is_gpu and not VIRTUAL_GPU.search(model) else None
        least = (peak or 0) * (LEAST_OF_PEAK if LARGE_GPU.search(model) else LEAST_OF_PEAK_IF_CAPPED)
        for name, device, rate in devices:
            subject = f"GPU {device} of {name}" if is_gpu else f"A core of {name}"
            slow = f"{subject} is slow: it multiplies matrices at {rate:.3g} TFLOP/s"
            if rate < (SLOW_GPU_SHARE if is_gpu else SLOW_CPU_SHARE) * usual:
                outcome.blame(name, "slow_device", f"{slow}, against {usual:.3g} for its peers.")
            elif rate < least:
                outcome.blame(name, "slow_device", f"{slow}, and a healthy {model} gives at least {least:.3g}.")
