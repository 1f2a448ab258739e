"""The sampler's readings of sockets and stacks."""

import importlib
import socket
import sys
from contextlib import suppress

import pytest

from launcher.payload.sampler import Queues
from tests.helpers import REPOSITORY

SITE = "/env/lib/python3.11/site-packages"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's socket diagnostics")
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6])
def test_data_that_waits_in_a_real_socket_is_counted_for_its_peer(family):
    queues, address = Queues(), "127.0.0.77"
    with socket.socket(family) as server, socket.socket() as receiver:
        server.bind(("127.0.0.1" if family == socket.AF_INET else "::ffff:127.0.0.1", 0))  # gRPC's are of this form.
        server.listen()
        receiver.bind((address, 0))
        receiver.connect(("127.0.0.1", server.getsockname()[1]))
        sender, _ = server.accept()
        queues.poll()
        sender.setblocking(False)
        with suppress(BlockingIOError):
            while sender.send(bytes(65536)):
                pass
        queues.poll()
        sender.close()
    sample = queues.take()["queues"]
    assert (sample["polls"], sample["unsent"][address], sample["unread"] > 0) == (2, 1, True)


@pytest.mark.parametrize(
    ("frames", "letter"),
    [
        ([f"{SITE}/torch/utils/data/dataloader.py:_BaseDataLoaderIter.__next__", "/lib/queue.py:Queue.get"], "i"),
        (["/home/me/train.py:Loader.load_batch"], "i"),
        (["/home/me/train.py:get_batch", f"{SITE}/torch/distributed/distributed_c10d.py:broadcast"], "p"),
        ([f"{SITE}/torch/autograd/graph.py:_engine_run_backward"], "p"),
        ([f"{SITE}/torch/nn/parallel/distributed.py:forward", f"{SITE}/torch/nn/modules/linear.py:forward"], "o"),
        ([f"{SITE}/tensorflow/python/eager/execute.py:quick_execute"], "f"),
        (["/home/me/datasets/project/train.py:get_batch_norm_statistics"], "o"),
    ],
)
def test_a_stack_is_sorted_by_what_it_waits_for(monkeypatch, frames, letter):
    monkeypatch.syspath_prepend(REPOSITORY / "launcher/payload")
    assert importlib.import_module("stack_samples").phase(["/home/me/train.py:<module>", *frames]) == letter
