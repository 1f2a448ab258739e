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


def test_the_copies_of_a_lost_node_stay_until_its_replacement_has_a_snapshot(tmp_path):
    def save(data):
        content = hashlib.sha256(data).hexdigest()
        place = own.put("model", content, io.BytesIO(data), ())
        snapshot = Snapshot(1, 0, 1, {"model": Entry(content, len(data), 0, 0o644, "worker/0", 0)})
        own.write_index(Index([snapshot], {content: place}, ["worker/0"], has_ended=False))

    def mirrored():
        neighbour.mirror()
        return [(tmp_path / "1" / place).read_bytes() for place in neighbour.own_index().places.values()]

    with socket.create_server(("127.0.0.1", 0)) as free:
        peers = Peers({"worker/0": list(free.getsockname())}, "token")
    peers.serve("worker/0", tmp_path / "0")
    own, neighbour = (DiskStore(tmp_path / name, "worker/0", peers) for name in "01")
    save(b"step 1")
    assert mirrored() == [b"step 1"]
    own.write_index(NO_INDEX)
    assert (mirrored(), neighbour.own_index().snapshots) == ([b"step 1"], [])
    save(b"step 2")
    assert mirrored() == [b"step 2"]
