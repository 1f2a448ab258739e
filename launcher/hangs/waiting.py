"""Tell from a rank's stack and flight recorder whether it waits for other ranks."""

import re
from itertools import takewhile
from typing import NamedTuple

from launcher.hangs.snapshot import Frame, RankStack

C10D = "torch/distributed/distributed_c10d.py"
COLLECTIVE = re.compile(
    r"(all_|broadcast|reduce|gather|scatter|(monitored_)?barrier|send|recv|init_process_group|new_group)\w*"
)
ONLY_COMPUTING = ("backward", "cuda.synchronize")
"""A rank that is there waits for no other if its flight recorder has no open collective."""
# The innermost frame of a rank that may wait, as FILE:FUNCTION, and what that is called. It may also just compute.
MAY_WAIT = (
    (r"torch/autograd/\w+\.py:(_engine_run_)?backward", "backward"),
    (r"torch/nn/parallel/distributed\.py:", "DistributedDataParallel"),
    (r"torch/distributed/(?!checkpoint)", "torch.distributed"),
    (r"torch/cuda/\w+\.py:(\w+\.)?synchronize", "cuda.synchronize"),
    (r"tensorflow/python/client/session\.py:", "session.run"),
    (r"tensorflow/python/ops/gen_collective_ops\.py:", "a TensorFlow collective"),
    (r"tensorflow/python/(eager/(execute|context)\.py:|framework/ops\.py:(\w+\.)?_numpy)", "TensorFlow's execute"),
    (r"jax/(_src/(interpreters/pxla|pjit|array|api|distributed)|experimental/multihost_utils)\.py:", "JAX"),
    (r"horovod/\w+/mpi_ops\.py:", "Horovod"),
)


class Wait(NamedTuple):
    name: str
    is_certain: bool
    """Whether it is known to be a collective, and no long computation."""


def wait_of(rank: RankStack) -> Wait | None:
    """Return what the rank waits in, if anything."""
    if rank.state != "running" or rank.moves:
        return None
    # DDP waits inside backward(), and with NCCL a rank waits wherever it next needs the GPU.
    if collective := rank.open_collective:
        return Wait(collective.name, is_certain=True)
    if calls := list(filter(_is_collective, takewhile(lambda frame: not frame.is_users, rank.frames))):
        return Wait(calls[-1].function, is_certain=True)
    innermost = f"{rank.frames[0].module}:{rank.frames[0].function}" if rank.frames else ""
    name = next((name for pattern, name in MAY_WAIT if re.match(pattern, innermost)), None)
    if not name or (rank.collectives and name in ONLY_COMPUTING):
        return None
    return Wait(name, is_certain=False)


def _is_collective(frame: Frame) -> bool:
    return frame.module == C10D and bool(COLLECTIVE.fullmatch(frame.function))
