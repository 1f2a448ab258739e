"""How a node copies files, and which of them it copies again."""

import hashlib
import io
import os
import socket

import pytest

from launcher.payload.checkpoints.folder import CHUNK, CHUNKS_AHEAD, sha256_of
from launcher.payload.checkpoints.merging import NO_INDEX, Entry, Index, Snapshot
from launcher.payload.checkpoints.stores import DiskStore, Peers


@pytest.mark.parametrize("size", [0, 1, CHUNK, 3 * CHUNKS_AHEAD * CHUNK + 1])
def test_the_checksum_is_that_of_the_bytes_that_were_written(size):
    data, copy = os.urandom(size), io.BytesIO()
    assert sha256_of(io.BytesIO(data), copy) == hashlib.sha256(data).hexdigest()
    assert copy.getvalue() == data


@pytest.fixture
def stores(tmp_path):
    """The snapshots of worker/0: its own, which it serves, and those of its neighbour."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        peers = Peers({"worker/0": list(free.getsockname())}, "token")
    peers.serve("worker/0", tmp_path / "0")
    return [DiskStore(tmp_path / name, "worker/0", peers) for name in "01"]


def save(store, data):
    content = hashlib.sha256(data).hexdigest()
    files = {"model": Entry(content, len(data), 0, 0o644, "worker/0", 0)}
    place = store.put("model", content, io.BytesIO(data), ())
    store.write_index(Index([Snapshot(1, 0, 1, files)], {content: place}, ["worker/0"], has_ended=False))
    return files, place


def mirrored(store, folder, shared):
    store.mirror(shared)
    return [(folder / place).read_bytes() for place in store.own_index().places.values()]


def test_the_copies_of_a_lost_node_stay_until_its_replacement_has_a_snapshot(stores, tmp_path):
    own, neighbour = stores
    save(own, b"step 1")
    assert mirrored(neighbour, tmp_path / "1", {}) == [b"step 1"]
    own.write_index(NO_INDEX)
    assert (mirrored(neighbour, tmp_path / "1", {}), neighbour.own_index().snapshots) == ([b"step 1"], [])
    save(own, b"step 2")
    assert mirrored(neighbour, tmp_path / "1", {}) == [b"step 2"]


@pytest.mark.parametrize("at_hand", [b"step 1", b"step 2", None])
def test_a_shared_file_is_fetched_only_if_the_neighbour_no_longer_has_it(stores, tmp_path, at_hand):
    own, neighbour = stores
    shared, place = save(own, b"step 1")
    (tmp_path / "1/checkpoints").mkdir(parents=True)
    if at_hand:
        (tmp_path / "1/checkpoints/model").write_bytes(at_hand)
    if at_hand == b"step 1":
        (tmp_path / "0" / place).unlink()
    assert mirrored(neighbour, tmp_path / "1", shared) == [b"step 1"]
