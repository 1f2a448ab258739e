"""Time the training steps, and then the same steps without communication. workloads/torch/log.py reads the output."""

import argparse
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

from .training import Training

MOST_STEPS_IN_A_LINE = 10
COMPUTE_ONLY_STEPS = (3, 100)
"""They are a quarter as many as the timed steps, within these limits."""


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=Path, help="a JSON file with the model's configuration for Transformers")
    for name in ("device", "strategy", "precision", "optimizer"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("batch_size", "input_size", "num_batches", "num_warmup_batches"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args()


def join_ranks(device_kind: str) -> torch.device:
    """Join the process group, and return this rank's device."""
    if device_kind == "cpu":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    dist.init_process_group("nccl", device_id=device)
    return device


def say(text: str) -> None:
    """Print from the first rank of each worker."""
    if os.environ["LOCAL_RANK"] == "0":
        print(text, flush=True)


def run_steps(training: Training, count: int, label: str, *, shows_rate: bool = False) -> float:
    """Run the steps, and return the seconds that one took on average."""
    steps_in_a_line = min(max(count // 10, 1), MOST_STEPS_IN_A_LINE)
    dist.barrier()
    began = line_began = time.perf_counter()
    last_shown = 0
    for number in range(1, count + 1):
        loss = training.step()
        if number % steps_in_a_line and number < count:
            continue
        loss_value = loss.item()  # This waits for the GPU, so it is not done in every step.
        now = time.perf_counter()
        seconds = (now - line_began) / (number - last_shown)
        rate = f"{training.units_per_step / seconds:.3f} {training.unit}, loss {loss_value:.4f}, " if shows_rate else ""
        say(f"{label} {number}: {rate}{1000 * seconds:.3f} ms")
        line_began, last_shown = now, number
    return (line_began - began) / max(count, 1)


def of_all_ranks(number: float, device: torch.device) -> list[float]:
    numbers = torch.zeros(dist.get_world_size(), device=device)
    numbers[dist.get_rank()] = number
    dist.all_reduce(numbers)
    return list(numbers.tolist())


def main() -> None:
    flags = parse_flags()
    device = join_ranks(flags.device)
    ranks = dist.get_world_size()
    say(f"PyTorch {torch.__version__} on {dist.get_backend()}, ranks: {ranks}, threads: {torch.get_num_threads()}")
    training = Training(json.loads(flags.model.read_text()), flags, device)

    run_steps(training, flags.num_warmup_batches, "warm-up step")
    compute = run_steps(training, flags.num_batches, "step", shows_rate=True)
    step = max(of_all_ranks(compute, device))
    say(f"total for the whole cluster: {training.units_per_step / step:.3f} {training.unit}")

    if ranks > 1:
        fewest, most = COMPUTE_ONLY_STEPS
        with training.without_communication():
            run_steps(training, 2, "compute-only warm-up step")
            compute = run_steps(training, min(max(flags.num_batches // 4, fewest), most), "compute-only step")
    computes = of_all_ranks(compute, device)
    first = dist.get_rank()
    own = computes[first : first + int(os.environ.get("LOCAL_WORLD_SIZE", 1))]
    compute = min(max(computes), step)  # Noise can make it look longer than the step that it is a part of.
    say(f"this worker's compute: {1000 * max(own):.3f} ms")
    say(
        f"a step takes {1000 * step:.3f} ms: {1000 * compute:.3f} ms of compute "
        f"and {1000 * (step - compute):.3f} ms of exposed communication"
    )
    dist.destroy_process_group()
    # Freeing the model would join gloo's threads while holding the GIL, which one of them may be waiting for.
    os._exit(0)
