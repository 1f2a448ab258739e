"""A sweep finds its stored results by key and its nodes by run name. Release 0.1.0 computed these values."""

import pytest

from launcher.sweeps.cells import expand

SWEEPS = {
    "ec2": (
        {"model": ["resnet50", "vgg16"], "num_workers": 2, "max_hours": 2, "region": "us-east-1"},
        {"d72342c5fc9bf46a": "sweep", "153336a0e5caf3b4": "sweep"},
    ),
    "ec2 types": (
        {"worker_type": ["g4dn.xlarge", "c5.large"], "spot": True, "tags": "team=vision", "key_name": "mine"},
        {"a70911fd762c3e38": "sweep-g4dn.xlarge", "9ca0c852e82ad6c0": "sweep-c5.large"},
    ),
    "ec2 regions": (
        {"region": ["us-east-1", "eu-west-1"], "profile": "work", "wait_for_capacity": 5, "ssh_user": "me"},
        {"0a95bf9cd40919a5": "sweep-us-east-1", "c0e5df4b38fe7507": "sweep-eu-west-1"},
    ),
    "ec2 limit": (
        {"idle_minutes": [5, 10], "data_dir": "s3://bucket/data", "workload_args": ["--use_fp16", "--sync_on_finish"]},
        {"5b979a98d4d41a7b": "sweep", "95226d223a026c38": "sweep"},
    ),
    "ec2 images": (
        {"ami": ["ami-0123456789abcdef0", "ami-0123456789abcdef1"], "workload": "cnn", "batch_size": "auto"},
        {"a6370a27afce4e35": "sweep-ami-0123456789abcdef0", "3562552bad67d6b6": "sweep-ami-0123456789abcdef1"},
    ),
    "providers": (
        {"provider": ["local", "ec2"], "copies": 2},
        {"0b4e888730ee765e": "sweep-local", "e2cc7af7870af534": "sweep-ec2"},
    ),
    "local": (
        {"provider": "local", "benchmarks_dir": "/benchmarks", "precision": "fp16", "telemetry": False},
        {"01e9ada0c4e11ee7": "sweep"},
    ),
    "local model file": ({"provider": "local", "model": "net.py:build"}, {"7bbd8778c41a55d9": "sweep"}),
    "local command": (
        {
            "provider": "local",
            "command": "python train.py",
            "metric": "rate=(\\d+)",
            "upload": "code",
            "env": "TOKEN=abc",
        },
        {"180feda19ea9eb14": "sweep"},
    ),
    "hosts": (
        {"provider": "hosts", "hosts": "gpu1,gpu2", "num_gpus": [1, 2], "setup": "true"},
        {"81a2a7d3023284da": "sweep", "53fdd7250d8b1326": "sweep"},
    ),
    "hosts command": (
        {"hosts": "gpu1", "command": "true", "stall_timeout": [10, 20]},
        {"39a3d2ecb9cc565d": "sweep", "bff5e1143b3ea433": "sweep"},
    ),
    "kubernetes": (
        {"provider": "kubernetes", "namespace": "ml", "num_gpus": [1, 2]},
        {"4d0545f9984ca037": "sweep-1", "d888a2aff897a2d2": "sweep-2"},
    ),
    "kubernetes images": (
        {"provider": "kubernetes", "image": ["repo/a:1", "repo/b:1"], "command": "true"},
        {"32fb1fff6e55da79": "sweep-repo-a-1-f84f98", "919214fa60b226a4": "sweep-repo-b-1-e288c0"},
    ),
    "inference": (
        {"model_repository": "models", "images": "photos", "protocol": ["http", "grpc"]},
        {"adc15cfb57c52123": "sweep", "4f5f00310e63f9fa": "sweep"},
    ),
    "inference from S3": (
        {"model_repository": "s3://bucket/models", "images": ["s3://bucket/a", "s3://bucket/b"]},
        {"a0534eb7d924fd96": "sweep", "016d4a96b5bdb008": "sweep"},
    ),
    "inference on kubernetes": (
        {"provider": "kubernetes", "model_repository": "models", "images": "s3://bucket/a"},
        {"854c0e141a80b8fa": "sweep"},
    ),
    "inference images": (
        {"model_repository": "models", "image": ["triton:1", "triton:2"]},
        {"7a5fec332dba809f": "sweep-triton-1-d75a72", "039a340c57c8a1eb": "sweep-triton-2-2ff761"},
    ),
    "inference at a URL": ({"url": "localhost:8000", "batch_sizes": "1,8"}, {"8eee7b999f4f6a0b": "sweep"}),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_cells_keep_their_keys_and_runs(name, monkeypatch):
    # Some keys hold the current folder, and those of the local provider its Python.
    monkeypatch.chdir("/")
    monkeypatch.setattr("sys.executable", "/usr/bin/python3")
    monkeypatch.delenv("LAUNCHER_TELEMETRY")
    content, runs_by_key = SWEEPS[name]
    assert {cell.key: cell.run for cell in expand(content, {}).cells} == runs_by_key
