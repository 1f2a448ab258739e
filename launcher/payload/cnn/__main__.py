"""One task of the benchmark. The flags and the step and total lines are those of tf_cnn_benchmarks."""

import argparse
import sys
from typing import NoReturn


class FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"FATAL Flags parsing error: {message}")


def main() -> None:
    def hosts(text: str) -> list[str]:
        return text.split(",")

    parser = FlagParser(prog="cnn", allow_abbrev=False)
    parser.add_argument("--job_name", choices=["ps", "worker"], default="worker")
    parser.add_argument("--task_index", type=int, default=0)
    parser.add_argument("--ps_hosts", type=hosts, default=[])
    parser.add_argument("--worker_hosts", type=hosts, default=[])
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--num_batches", type=int, default=50)
    parser.add_argument("--num_warmup_batches", type=int, default=10)
    parser.add_argument("--display_every", type=int, default=10)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--num_gpus", type=int, default=1)
    parser.add_argument(
        "--variable_update",
        choices=["parameter_server", "distributed_replicated"],
        default="parameter_server",
    )
    parser.add_argument("--init_learning_rate", type=float, default=0.01)
    parser.add_argument("--tf_random_seed", type=int, default=1234)
    parser.add_argument("--weights_file", help="where worker 0 saves the trained weights, as one .npy vector")
    flags = parser.parse_args()
    if flags.display_every < 1:
        parser.error("--display_every must be at least 1")

    # TensorFlow is imported only now, so that a wrong flag is reported at once.
    if flags.job_name == "ps":
        from .exchange import serve

        serve(flags)
    else:
        from .models import UnknownModel
        from .worker import train

        try:
            train(flags)
        except UnknownModel as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
