"""Ranks as py-spy and the flight recorder show them."""

from launcher.hangs.snapshot import Collective, Frame, RankStack, Thread

PACKAGES = "/env/lib/python3.11/site-packages"
C10D = f"{PACKAGES}/torch/distributed/distributed_c10d.py"


def own(function, line):
    return Frame(function, "/home/ubuntu/train.py", line)


LOADING = [Frame("wait", "/usr/lib/python3.11/threading.py", 331), own("load_batch", 41), own("<module>", 60)]
ALL_REDUCE = [Frame("all_reduce", C10D, 3252), own("<module>", 62)]
BARRIER = [Frame("barrier", C10D, 5000), own("<module>", 64)]
BACKWARD = [Frame("_engine_run_backward", f"{PACKAGES}/torch/autograd/graph.py", 979), own("<module>", 61)]
ITEM = [own("log_loss", 20), own("<module>", 63)]
EXECUTE = Frame("quick_execute", f"{PACKAGES}/tensorflow/python/eager/execute.py", 53)
TRAIN_STEP = [EXECUTE, own("<module>", 50)]


def recorded(name, *, is_open=True, size=8, number=7):
    return {"collectives": [Collective(group="0", number=number, name=name, sizes=[[size]], is_open=is_open)]}


def rank(frames=(), *others, **details):
    return {"threads": [Thread("", own_frames) for own_frames in (frames, *others) if own_frames], **details}


def ranks(*each):
    return [RankStack(task=f"worker/{index}", name=f"worker/{index}", **details) for index, details in enumerate(each)]
