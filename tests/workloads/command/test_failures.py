"""What the errors of c10d, gloo, NCCL and CUDA mean, whether they are retried, and which rank is blamed."""

import importlib.util

import pytest

import launcher
from launcher.jobs.judge import ObservedTask, judge
from launcher.jobs.retries import earns_retry
from launcher.settings.groups import JobSettings
from launcher.types import Failure
from launcher.workloads.command.log import CommandLog

PEER = "retryable_endpoint_failure"
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:59623."
STUCK = (
    "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 9000ms for recv operation to complete"
)
NCCL = (
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, {}, NCCL version 2.27.3\n{}\nLast error:\n{}"
)
SYSTEM = ("unhandled system error (run with NCCL_DEBUG=INFO for details)", "ncclSystemError: System call failed.")
USAGE = ("invalid usage (run with NCCL_DEBUG=WARN for details)", "ncclInvalidUsage: This usually reflects ...")
REMOTE = NCCL.format("remote process exited or there was a network error", "ncclRemoteError: A call failed", "")
CUDA = "torch.AcceleratorError: CUDA error: {}\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
ECC = CUDA.format("uncorrectable ECC error encountered")
# The exception, its kind, the attempts that it gets of 3, and a part of the advice.
ERRORS = [
    ("DistNetworkError: The server socket has failed to listen. name: EADDRINUSE", "port_in_use", 3, "MASTER_PORT"),
    (
        "DistStoreError: Timed out after 60 seconds waiting for clients. 1/2 clients joined.",
        *("rendezvous_timeout", 2, "world size"),
    ),
    (
        "DistNetworkError: The client socket has timed out after 60000ms while trying to connect to (10.0.0.1, 2).",
        *("rendezvous_timeout", 2, "MASTER_ADDR"),
    ),
    (CLOSED, PEER, 3, "other tasks' logs"),
    ("RuntimeError: Read error [10.0.0.2]:6366: Connection reset by peer", PEER, 3, "other tasks' logs"),
    (STUCK, "collective_timeout", 2, "same calls"),
    (REMOTE, PEER, 3, "network"),
    (NCCL.format(*SYSTEM, "Call to ibv_reg_mr failed"), "nccl_system_error", 2, "NCCL_DEBUG"),
    (
        NCCL.format(*SYSTEM, "Error while creating shared memory segment /dev/shm/nccl-a, No space left on device"),
        *("fatal_environment_error", 1, "/dev/shm"),
    ),
    (NCCL.format(*USAGE, ""), "gpu_program_error", 1, "NCCL_DEBUG"),
    (NCCL.format(*USAGE, "Duplicate GPU detected : rank 0 and rank 1"), "gpu_program_error", 1, "LOCAL_RANK"),
    (NCCL.format(*USAGE, "Multiple Ranks are using the same GPU/Partition."), "gpu_program_error", 1, "LOCAL_RANK"),
    (NCCL.format("unhandled cuda error", "", "Cuda failure 2 'out of memory'"), "oom", 1, "smaller batch"),
    ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "oom", 1, "fewer DataLoader workers"),
    ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", "oom", 1, "smaller batch"),
    ("jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to", "oom", 1, "smaller batch"),
    (CUDA.format("device-side assert triggered"), "gpu_program_error", 1, "CUDA_LAUNCH_BLOCKING"),
    (CUDA.format("no kernel image is available for execution on the device"), "fatal_environment_error", 1, "build"),
    (CUDA.format("CUDA driver version is insufficient for CUDA runtime"), "fatal_environment_error", 1, "driver"),
    (CUDA.format("an illegal memory access was encountered"), "gpu_program_error", 1, "illegal memory access"),
    (ECC, "gpu_fault", 3, "faulty GPU"),
    (CUDA.format("uncorrectable NVLink error detected during the execution"), "gpu_fault", 3, "faulty GPU"),
]
RANKS = """
import datetime, os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
for step in range(5):
    if step == 3 and dist.get_rank() == dist.get_world_size() - 1:
        exec(sys.argv[1])
    options = dist.AllreduceOptions()
    options.timeout = datetime.timedelta(seconds=int(sys.argv[2]) if step == 3 else 300)
    dist.group.WORLD.allreduce([torch.ones(1)], options).wait()
"""


def raised(exception, rank=None):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 4', "    step()", *exception.splitlines()]
    return lines if rank is None else [f"[rank{rank}]: {line}" for line in lines]


def aborted(rank, text):
    """Return what PyTorch prints when its watchdog ends a rank."""
    frames = [f"frame #{number}: c10d::ProcessGroupNCCL::watchdogHandler() + 0x222" for number in range(40)]
    logged = f"[rank{rank}]:[E1231 02:07:08.4 ProcessGroupNCCL.cpp:607] [Rank {rank}] {text}"
    return [logged, *frames, "terminate called after throwing an instance of 'c10::Error'", f"  what():  {text}"]


def watchdog(rank, number=7):
    return aborted(rank, f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType=ALLREDUCE)")


def torchrun(exit_codes):
    """Return its summary for the exit codes by rank. The last is what it takes for the root cause."""
    lines = raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
    for rank, code in exit_codes.items():
        lines += ["[0]:", f"  rank      : {rank} (local_rank: 0)", f"  exitcode  : {code} (pid: {100 + rank})"]
    return lines


def mpirun(rank, code):
    return ["The first process to do so was:", f"  Process name: [[27343,1],{rank}]", f"  Exit code:    {code}"]


def task(index, lines, exit_code=1, **options):
    reader = CommandLog(f"worker/{index}", **options)
    for line in lines:
        reader.feed(line)
    return ObservedTask(name=reader.task, kind="main", reader=reader, ended=exit_code is not None, exit_code=exit_code)


def failure_of(*tasks):
    return judge(tasks, now=60, previous=judge(tasks)).failure


def attempts(*failures, allowed=3):
    job = JobSettings(max_attempts=allowed)
    return next(count for count in range(1, allowed + 1) if not earns_retry(failures[:count], job))


@pytest.mark.parametrize(("exception", "kind", "tries", "advice"), ERRORS)
def test_each_error_has_its_kind_its_retries_and_advice(exception, kind, tries, advice):
    plain = failure_of(task(0, raised(exception)))
    ranked = failure_of(task(0, [*raised(exception, 5), *torchrun({5: 1})]))
    for failure in (plain, ranked):
        assert (failure.kind, attempts(*[failure] * 3)) == (kind, tries)
        assert advice in failure.message
    assert ranked.message.startswith("Rank 5 of worker/0 ")


@pytest.mark.parametrize("exception", [row[0] for row in ERRORS])
def test_an_error_that_was_survived_changes_nothing(exception):
    assert judge([task(0, raised(exception), exit_code=0)]).state == "succeeded"
    for later in (raised("KeyError: 3"), ["step"] * 101):
        failure = failure_of(task(0, [*raised(exception), *later]))
        assert (failure.kind, earns_retry([failure], JobSettings())) == ("task_died", False)


@pytest.mark.parametrize(
    "lines",
    [
        ["curl: (7) Failed to connect to 10.0.0.9 port 80: Connection refused"],
        ["wandb: Network error (Connection refused), entering retry loop."],
        ["Last container:", "  Exit code: 137"],
        ["[rank0]:CUDA out of memory, so the batch is halved", *["[rank0]:[titan] step"] * 101],
        ["GPU 0: 0 uncorrectable ECC errors"],
    ],
)
def test_unrelated_output_explains_nothing(lines):
    assert failure_of(task(0, lines, 2)).message == "worker/0 exited with code 2."


def test_a_time_out_of_nccl_is_retried_until_its_number_recurs():
    first, second = (failure_of(task(0, watchdog(0, number), 134)) for number in (7, 70))
    stored = Failure(first.kind, first.task, first.message, first.lines)
    assert (attempts(stored, first, allowed=9), attempts(first, second, first, allowed=9)) == (2, 3)


@pytest.mark.parametrize(
    ("lines", "exit_code", "kind", "start"),
    [
        (
            [*raised(CLOSED, 2), *raised("KeyError: 3", 3), *torchrun({3: 1, 2: 1})],
            1,
            "task_died",
            "Rank 3 of worker/1",
        ),
        ([*raised(CLOSED, 2), *torchrun({3: -9, 2: 1})], 1, "oom", "Rank 3 of worker/1 had a process killed"),
        ([*raised(CLOSED, 2), *torchrun({3: 1, 2: 1})], 1, "task_died", "Rank 3 of worker/1 exited with code 1"),
        ([*raised(CLOSED, 2), *torchrun({3: -11, 2: 1})], 1, "task_died", "Rank 3 of worker/1 was ended by SIGSEGV"),
        ([*raised("ImportError: x"), *torchrun({**dict.fromkeys(range(60), -15), 3: 1})], 1, "fatal_env", "Rank 3 "),
        (
            [*raised("KeyError: 3", 3), "Unable to shutdown process 102 via 15", *torchrun({2: -9, 3: 1})],
            *(1, "task_died", "Rank 3 of worker/1 raised"),
        ),
        (
            [*aborted(3, ECC.splitlines()[0]), *watchdog(2) * 7, *torchrun({3: -6, 2: -6})],
            *(1, "gpu_fault", "Rank 3 of worker/1"),
        ),
        ([f"[rank1]:{line}" for line in raised("KeyError: 3", 3)], 1, "task_died", "Rank 3 of worker/1"),
        ([f"[default1]:{line}" for line in raised("KeyError: 3", 3)], 1, "task_died", "Rank 3 of worker/1"),
        (
            [*raised("KeyError: 3", 3), "[rank: 1] Child process with PID 9 terminated with code 1. Forcefully"],
            *(137, "task_died", "Rank 3 of worker/1 raised"),
        ),
    ],
)
def test_the_culprit_is_found_among_its_victims(lines, exit_code, kind, start):
    victims = task(0, [*raised(REMOTE, 0), *watchdog(1), *torchrun({1: -6, 0: 1})])
    failure = failure_of(victims, task(1, lines, exit_code))
    assert (failure.task, failure.kind[: len(kind)], failure.message[: len(start)]) == ("worker/1", kind, start)


@pytest.mark.parametrize(
    ("lines", "exit_code", "kind", "start"),
    [
        ([*raised(CLOSED, 0), *raised("KeyError: 3", 9), *mpirun(0, 1)], 1, "task_died", "Rank 9, which worker/0 st"),
        ([*raised(CLOSED, 0), *mpirun(9, 4)], 4, "task_died", "Rank 9, which worker/0 started, exited with code 4"),
        (
            [
                *raised(CLOSED, 0),
                "mpirun noticed that process rank 9 with PID 0 on node b exited on signal 9 (Killed).",
            ],
            *(137, "oom", "Rank 9, which worker/0 started on b,"),
        ),
        (
            [f"[1,9]<stderr>:{line}" for line in raised("KeyError: 3")] + raised(CLOSED),
            *(1, "task_died", "Rank 9, which"),
        ),
        (
            ["b: Test NCCL failure common.cu:1012 'unhandled system error / '", *mpirun(9, 3)],
            *(3, "nccl_system_error", "A rank, which worker/0 started on b,"),
        ),
        (
            [f"10.0.0.2: {line}" for line in raised(ECC, 9)],
            1,
            "gpu_fault",
            "Rank 9, which worker/0 started on 10.0.0.2",
        ),
        (["mpirun was unable to find the specified executable file, and"], 134, "fatal_environment_error", "A program"),
        (["mpirun was unable to launch the specified application as it"], 132, "fatal_environment_error", "A program"),
        (["10.0.0.2: [ERROR] ['train.py'] exits with return code = -9"], 247, "oom", "A rank, which worker/0 started"),
    ],
)
def test_a_rank_of_mpirun_or_deepspeed_is_not_placed_on_the_first_node(lines, exit_code, kind, start):
    failure = failure_of(task(0, lines, exit_code, starts_peers=True))
    assert (failure.kind, failure.message[: len(start)]) == (kind, start)


@pytest.mark.parametrize(
    ("lines", "exit_code", "start"),
    [
        (
            aborted(1, "[enforce fail at /gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 16 vs 4"),
            *(134, "Rank 1 of worker/1 got other data"),
        ),
        (
            raised("RuntimeError: [enforce fail at gloo/transport/tcp/device.cc:99] rv == 0. -3 vs 0", 1),
            *(1, "Rank 1 of worker/1 raised"),
        ),
    ],
)
def test_an_assertion_of_gloo_is_the_ranks_own_error(lines, exit_code, start):
    failure = failure_of(task(0, raised(CLOSED, 0)), task(1, lines, exit_code))
    assert (failure.message[: len(start)], earns_retry([failure], JobSettings())) == (start, False)


def test_a_rank_that_loses_a_web_server_has_lost_no_peer():
    chain = [
        *raised("ConnectionRefusedError: [Errno 111] Connection refused", 1),
        "[rank1]: During handling of the above exception, another exception occurred:",
        *raised("urllib.error.URLError: <urlopen error [Errno 111] Connection refused>", 1),
    ]
    failure = failure_of(task(0, raised(CLOSED, 0)), task(1, chain))
    assert (failure.kind, failure.message) == ("task_died", "Rank 1 of worker/1 raised an exception.")


def test_a_culprit_that_never_exits_is_still_reported():
    failure = failure_of(task(0, raised(CLOSED, 0)), task(1, raised(ECC, 1), exit_code=None))
    assert (failure.kind, failure.task) == ("gpu_fault", "worker/1")


def test_the_judge_waits_while_torchrun_stops_the_ranks_beside_the_culprit():
    tasks = [task(0, raised(CLOSED, 0)), task(1, ["W1231 Sending process 7 closing signal SIGTERM"], exit_code=None)]
    assert judge(tasks, now=35, previous=judge(tasks)).state == "failing"


def test_of_two_own_errors_the_earlier_is_reported():
    culprit = task(1, raised("KeyError: 3"))
    earlier = judge([task(0, [], exit_code=None), culprit])
    assert (
        judge([task(0, raised("RuntimeError: a peer left")), culprit], now=1, previous=earlier).failure.task
        == "worker/1"
    )


@pytest.mark.parametrize(
    ("other", "suspect"),
    [
        (task(1, [*watchdog(2), *torchrun({3: -15, 2: -6})]), "rank 3 of worker/1"),
        (task(1, ["Loading"], exit_code=None), "worker/1"),
        (task(1, ["Done"], exit_code=0), "worker/1"),
    ],
)
def test_a_time_out_is_blamed_on_the_rank_that_reported_none(other, suspect):
    failure = failure_of(task(0, [*watchdog(0), *watchdog(1), *torchrun({1: -15, 0: -6})]), other)
    assert (failure.kind, failure.task) == ("collective_timeout", "worker/1")
    assert failure.message.startswith(f"The others probably waited for {suspect}. ")


def test_the_victims_flood_does_not_bury_the_culprit():
    victims = [line for rank in range(64) for line in raised("  File 'deep.py'\n" * 200 + CLOSED, rank)]
    data = "\n".join(["step"] * 999 + raised(ECC, 64) + victims).encode()
    rest = data[CommandLog("worker/0").skim(data, 0) :].decode().splitlines()
    assert (rest[0], failure_of(task(0, rest)).kind) == (raised(ECC, 64)[0], "gpu_fault")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "kind", "tries", "start"),
    [
        ("torchrun --nproc-per-node=$((RANK + 1)) ranks.py '1 / 0' 300", "task_died", 1, "Rank 2 of worker/1 raised"),
        ("torchrun ranks.py 'os.kill(os.getpid(), 9)' 300", "oom", 1, "Rank 1 of worker/1 had a process killed"),
        ("python ranks.py 'time.sleep(600)' 1", "collective_timeout", 2, "worker/1 is in <module> (<string>:1); "),
    ],
)
def test_real_pytorch_on_two_nodes(ec2, tmp_path, command, kind, tries, start):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch, which `scripts/test --all` installs")
    (tmp_path / "ranks.py").write_text(RANKS)
    with pytest.raises(launcher.JobFailed) as error:
        launcher.launch(command=command, num_workers=2, upload=tmp_path / "ranks.py")
    failure = error.value.failure
    assert (failure.kind, failure.task, error.value.result.attempts) == (kind, "worker/1", tries)
    assert failure.message.startswith(start)


@pytest.mark.slow
def test_without_another_attempt_a_faulty_node_is_replaced_as_the_message_says(ec2):
    command = f"[ $RANK = 0 ] || [ ! -e used ] || {{ echo '{ECC.splitlines()[0]}'; exit 1; }}; touch used"
    good, bad = (node["id"] for node in launcher.launch(command=command, num_workers=2).nodes)
    with pytest.raises(launcher.JobFailed) as error:
        launcher.launch(command=command, num_workers=2, max_attempts=1)
    assert (error.value.failure.task, error.value.result.attempts, error.value.exit_code) == ("worker/1", 1, 3)
    assert f"aws ec2 terminate-instances --region=us-east-1 --instance-ids {bad}" in str(error.value)
    ec2.connect("us-east-1").terminate_instances(InstanceIds=[bad])
    kept, new = (node["id"] for node in launcher.launch(command=command, num_workers=2).nodes)
    assert (kept == good, new == bad) == (True, False)
