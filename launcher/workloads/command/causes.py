"""What the errors of Python, TensorFlow, c10d, gloo, NCCL and CUDA mean, and what to do about each."""

import re
from typing import NamedTuple

from launcher.types import SYMPTOMS


class Cause(NamedTuple):
    kind: str
    pattern: str
    message: str
    """It follows the name of a task or a rank."""
    is_survivable: bool = False
    """Whether programs often catch this exception and print it, so that it counts only with a traceback."""

    @property
    def is_symptom(self) -> bool:
        return self.kind in SYMPTOMS


HOST_MEMORY = Cause(
    "oom",
    r"is killed by signal: Killed|terminated with signal SIGKILL|died with <Signals\.SIGKILL",
    "had a process killed (SIGKILL), most likely because the node ran out of memory; `sudo dmesg` there tells. "
    "Use fewer DataLoader workers, keep less data in memory, or choose a larger --worker_type.",
)
LOST_PEER = Cause(
    "retryable_endpoint_failure",
    r"UnavailableError|Connection (closed|reset) by (remote )?peer|Connection was likely closed"
    r"|(Error|NCCL|c10d|UNAVAILABLE).*Connection refused|JAX distributed service detected fatal errors"
    r"|Dist(Network|Store)Error|Rendezvous(Connection|Closed)Error|Gloo connectFullMesh failed"
    r"|\[[^] ]*gloo/transport/"  # Not "[enforce fail at ...", which is a failed assertion of this rank.
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted",
    "lost its connection to another task. If that keeps happening, read the other tasks' logs and check the network.",
)
# The first that matches a line is taken.
CAUSES = (
    Cause(
        "gpu_fault",
        r"uncorrectable (ECC|NVLink) error\b",
        "has a faulty GPU, which reported an error that it could not correct.",
    ),
    Cause(
        "fatal_environment_error",
        r"Error while creating shared memory segment|failed to extend /dev/shm/nccl-|is killed by signal: Bus error",
        "ran out of shared memory. Empty /dev/shm on the node, or make it larger.",
    ),
    Cause("storage_error", r"No space left on device|Disk quota exceeded", "ran out of disk space.", True),
    Cause(
        "oom",
        r"ResourceExhaustedError|RESOURCE_EXHAUSTED: Out of memory|(Jax|Xla)RuntimeError: RESOURCE_EXHAUSTED"
        r"|OutOfMemoryError|CUDA (error: )?out of memory|(Cuda|CUDA) failure .*'out of memory'",
        "ran out of memory. Use a smaller batch, or a --worker_type whose GPUs have more memory.",
    ),
    Cause(
        "oom",
        r"^MemoryError|DefaultCPUAllocator: (can't allocate|not enough) memory",
        "ran out of memory. Keep less data in memory, or choose a larger --worker_type.",
    ),
    HOST_MEMORY,
    Cause(
        "fatal_environment_error",
        r"no kernel image is available",
        "has a program that was not built for this GPU. Install a build that was, with --setup or --image.",
    ),
    Cause(
        "fatal_environment_error",
        r"CUDA driver version is insufficient",
        "needs a newer NVIDIA driver. Use a machine image that has one, or a build for an older CUDA.",
    ),
    Cause(
        "gpu_program_error",
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
        "shares its GPU with another rank. Start one rank for each GPU, and have each choose its own by LOCAL_RANK.",
    ),
    Cause(
        "gpu_program_error",
        r"ncclInvalidUsage|NCCL (error|failure).*invalid usage",
        "used NCCL wrongly. Check that each rank has a GPU of its own. --env NCCL_DEBUG=WARN shows NCCL's reason.",
    ),
    Cause(
        "gpu_program_error",
        r"device-side assert triggered",
        "failed an assertion on the GPU, often for an index or a label that is out of range. "
        "--env CUDA_LAUNCH_BLOCKING=1 makes the traceback show where.",
    ),
    Cause(
        "gpu_program_error",
        r"an illegal memory access was encountered",
        "made an illegal memory access on the GPU. --env CUDA_LAUNCH_BLOCKING=1 makes the traceback show where.",
    ),
    Cause(
        "task_died",
        r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives",
        "got other data than it expected in a collective. Check that all ranks make the same calls with the same "
        "sizes. --env TORCH_DISTRIBUTED_DEBUG=DETAIL shows where they differ.",
    ),
    Cause(
        "port_in_use",
        r"(?i)address already in use|EADDRINUSE|server socket has failed to listen|Could not start gRPC server",
        "could not open its port. Each attempt has another $MASTER_PORT, so use that instead of a fixed port.",
    ),
    Cause(
        "fatal_environment_error",
        r"^ModuleNotFoundError: No module named '(tensorflow|keras)'",
        "cannot run. Install TensorFlow with --setup='pip install tensorflow', or choose another --python.",
        True,
    ),
    Cause(
        "fatal_environment_error",
        r"^(ImportError|ModuleNotFoundError|SyntaxError|IndentationError)|can't open file|Could not activate the env",
        "cannot run. Send its files with --upload, install what it needs with --setup, or choose another --python.",
        True,
    ),
    Cause(
        "fatal_flag_error",
        r"FATAL Flags parsing error|: error: (unrecognized |the following )?argument",
        "refused its flags.",
        True,
    ),
    Cause(
        "nccl_system_error",
        r"ncclSystemError|unhandled system error",
        "had a socket, a device or shared memory fail under NCCL. --env NCCL_DEBUG=WARN shows which call failed.",
    ),
    Cause(
        "rendezvous_timeout",
        r"waiting for clients\. \d+/\d+ clients joined|RendezvousTimeoutError|wait timeout after \d+ms, keys",
        "timed out waiting for the other ranks to join. "
        "Check that every rank starts, and that the world size is the number of ranks.",
    ),
    Cause(
        "rendezvous_timeout",
        r"The client socket has timed out after",
        "timed out connecting to rank 0. "
        "Check that rank 0 starts, and that the nodes can reach it at $MASTER_ADDR and $MASTER_PORT.",
    ),
    Cause(
        "collective_timeout",
        r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (recv|send) operation",
        "timed out waiting for another rank in a collective. "
        "Check that all ranks make the same calls, or raise the timeout of init_process_group if one is just slow.",
    ),
    LOST_PEER,
)


def cause_of(line: str) -> Cause | None:
    return next((cause for cause in CAUSES if re.search(cause.pattern, line)), None)
