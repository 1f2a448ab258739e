"""How long claims and queues are waited for. A queue such as Kueue holds a Job by suspending it."""

from types import SimpleNamespace

import pytest

from launcher.errors import CloudError
from launcher.providers.kubernetes import pending_pods
from launcher.providers.kubernetes.manifests import INDEX, QUEUE, ROLE

METADATA = {"name": "a-worker", "uid": "1", "labels": {QUEUE: "gpus", ROLE: "worker"}, "annotations": {INDEX: "0"}}
SUSPENDED = {"metadata": METADATA, "spec": {"suspend": True}}
UNSCHEDULABLE = {
    "metadata": METADATA,
    "spec": {},
    "status": {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]},
}
NOT_BOUND = "0/1 nodes are available: pod has unbound immediate PersistentVolumeClaims. not found"
UNBOUND = {
    "metadata": METADATA,
    "spec": {"volumes": [{"emptyDir": {}}, {"persistentVolumeClaim": {"claimName": "imagenet"}}]},
    "status": {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": NOT_BOUND}]},
}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pending_pods, "time", clock)
    return clock


@pytest.mark.parametrize(("minutes", "seconds"), [(0, 600), (1, 60), (60, 3600)])
def test_a_queue_gets_wait_for_capacity_or_else_start_timeout(clock, minutes, seconds):
    told = []
    policy = pending_pods.PendingPodPolicy(minutes, 600, told.append)
    for clock.now in (1, 10, seconds):
        policy.check([SUSPENDED], [], [])
    assert len(told) == 1 and "the queue gpus" in told[0]
    clock.now += 1
    with pytest.raises(CloudError, match=r"(?s)the queue gpus has not admitted a-worker.*--wait_for_capacity"):
        policy.check([SUSPENDED], [], [])


def test_time_in_a_queue_does_not_count_against_the_wait_for_room(clock):
    policy = pending_pods.PendingPodPolicy(10, 60, print)
    clock.now = 599
    policy.check([SUSPENDED], [], [])
    clock.now += 599
    policy.check([], [UNSCHEDULABLE], [])
    clock.now += 2
    with pytest.raises(CloudError, match="Unschedulable"):
        policy.check([], [UNSCHEDULABLE], [])


@pytest.mark.parametrize(("minutes", "seconds"), [(0, 600), (1, 600), (60, 3600)])
def test_a_claim_gets_the_longer_of_start_timeout_and_wait_for_capacity(clock, minutes, seconds):
    told = []
    policy = pending_pods.PendingPodPolicy(minutes, 600, told.append)
    for clock.now in (1, 15, seconds):
        policy.check([], [UNBOUND], [])
    assert len(told) == 1 and "kubectl describe pvc imagenet" in told[0]
    clock.now += 1
    with pytest.raises(CloudError, match=r"(?s)the claim imagenet is not bound.*--volume.*--wait_for_capacity"):
        policy.check([], [UNBOUND], [])


def test_the_waits_for_a_queue_a_claim_and_room_follow_one_another(clock):
    policy = pending_pods.PendingPodPolicy(0, 600, print)
    clock.now = 599
    policy.check([SUSPENDED], [], [])
    clock.now += 599
    policy.check([], [UNBOUND], [])
    clock.now += 3
    policy.check([], [UNSCHEDULABLE], [])
    clock.now += 2
    with pytest.raises(CloudError, match="Unschedulable"):
        policy.check([], [UNSCHEDULABLE], [])
