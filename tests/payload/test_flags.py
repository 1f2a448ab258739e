import pytest

from launcher.payload.cnn.errors import BadFlag
from launcher.payload.cnn.flags import parse_flags


@pytest.mark.parametrize(
    "words",
    [
        "--weight_decay=1",
        "--optimizer=rmsprop",
        "--momentum=0.5",
        "--momentum=1 --optimizer=momentum",
        "--init_learning_rate=nan",
        "--init_learning_rate=0.1 --forward_only",
        "--init_loss_scale=8",
        "--distortions",
        "--first_label=0",
        "--save_model_steps=5",
        "--all_reduce_spec=collective",
        "--all_reduce_spec=nccl --variable_update=replicated",
        "--cross_replica_sync=false",
        "--xla=maybe",
        "--variable_update=replicated --worker_hosts=a:1,b:1",
        "--variable_update=collective_all_reduce --worker_hosts=a:1 --ps_hosts=b:1",
    ],
)
def test_a_flag_that_would_not_be_honoured_is_refused_by_name(words):
    with pytest.raises(BadFlag, match=words.partition("=")[0]):
        parse_flags(words.split())


@pytest.mark.parametrize(
    ("word", "value"), [("--xla", True), ("--xla=T", True), ("--noxla", False), ("--xla=0", False)]
)
def test_switches_are_spelled_as_for_tf_cnn_benchmarks(word, value):
    assert parse_flags([word]).xla is value
