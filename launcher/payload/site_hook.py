"""Let the launcher see where a task's Python is. It lies on the task's PYTHONPATH as hook/sitecustomize.py.

Every Python of the task runs this, so it must work from 2.7 on, start quickly, and leave the program as it is.
"""

import os
import sys

FOLDER = os.path.dirname(os.path.abspath(__file__))
PR_SET_PTRACER = 0x59616D61
PR_SET_PTRACER_ANY = -1
MOST_ENTRIES = 500
"""The answer must be small, because writing much would make a stuck rank look busy."""
ENTRY_KEYS = ("process_group", "collective_seq_id", "profiling_name", "input_sizes", "is_p2p", "retired", "state")


def allow_py_spy():
    # type: () -> None
    """Under Ubuntu's rules only an ancestor may read a process, unless that admits the user's other processes."""
    with open("/proc/sys/kernel/yama/ptrace_scope") as scope:
        if scope.read().strip() != "1":
            return
    import ctypes

    prctl = ctypes.CDLL(None).prctl

    def allow():
        # type: () -> None
        prctl(PR_SET_PTRACER, ctypes.c_long(PR_SET_PTRACER_ANY), 0, 0, 0)

    allow()
    os.register_at_fork(after_in_child=allow)


def flight_recorder():
    # type: () -> dict[str, object]
    """Return this process's rank and its last collectives, which PyTorch gives only to the process itself."""
    import json

    distributed, c10d = sys.modules["torch.distributed"], sys.modules["torch._C._distributed_c10d"]
    if not distributed.is_initialized():
        return {}
    dumps = [getattr(c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")]
    entries = [entry for dump in dumps if dump for entry in json.loads(dump()).get("entries", [])[-MOST_ENTRIES:]]
    kept = [{key: entry.get(key) for key in ENTRY_KEYS} for entry in entries]
    return {"rank": distributed.get_rank(), "entries": kept}


def answer_requests():
    # type: () -> None
    """Write the flight recorder to a file whenever dump_stacks.py opens this process's pipe. Until then, sleep."""
    try:
        import _signal  # type: ignore[import-not-found, unused-ignore]

        _signal.pthread_sigmask(_signal.SIG_BLOCK, range(1, 32))  # They must go on waking the program's own threads.
        # Each container numbers its processes anew.
        pipe = "%s/%d-%d" % (FOLDER, os.stat("/proc/self/ns/pid").st_ino, os.getpid())
        if not os.path.exists(pipe):
            os.mkfifo(pipe, 0o600)
        while True:
            with open(pipe, "rb") as request:
                request.read()
            import json

            try:
                answer = flight_recorder()
            except Exception:
                answer = {}
            with open(pipe + ".draft", "w") as draft:
                json.dump(answer, draft)
            os.rename(pipe + ".draft", pipe + ".json")
    except Exception:
        return


class TorchWatcher:
    """An import finder that finds nothing. Only a process that imports PyTorch gets the thread that answers."""

    has_seen_torch = False

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> None
        if name == "torch.distributed" and not self.has_seen_torch:
            import _thread

            self.has_seen_torch = True
            try:
                _thread.start_new_thread(answer_requests, ())
            except RuntimeError:
                return


def step_aside():
    # type: () -> None
    """Leave sys.path as it would have been, and run the sitecustomize that this one hides."""
    entries = os.environ.get("PYTHONPATH", "").split(":")
    # FOLDER/. stands for an empty PYTHONPATH. Adding to an empty one puts the working folder on the path.
    was_extended = len(entries) > 1 and any(entry.endswith("/hook/.") for entry in entries)
    for index in reversed(range(len(sys.path))):
        if os.path.abspath(sys.path[index]) == FOLDER:
            sys.path[index : index + 1] = [os.getcwd()] if was_extended else []
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    try:
        allow_py_spy()
    except Exception:  # Most systems have no such rule. If this one has, dump_stacks.py says so.
        pass
    if sys.version_info[0] > 2:
        sys.meta_path.insert(0, TorchWatcher())
    step_aside()
