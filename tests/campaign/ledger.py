"""What the stand-in for training says that it loaded, wrote and gave up."""

import json


class Ledger:
    def __init__(self, folder):
        self._path = folder / "ledger"

    def entries(self, event):
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def missing(self, find_texts):
        """Return the entries of the files that are not found, although the job neither replaced nor removed them."""
        written = self.entries("wrote")
        found = find_texts()  # In this order, because the job may still be at work.
        given_up = {entry["text"] for entry in self.entries("gave up")}
        return [entry for entry in written if entry["text"] not in found | given_up]

    def check_loads(self, *, may_go_back):
        """Assert that all ranks began each attempt with the same whole set: the latest, unless they may go back."""
        loads = self.entries("loaded")
        saves = [entry for entry in self.entries("wrote") if entry["name"].endswith("/metadata")]
        for load in loads:
            attempt = load["attempt"]
            assert not load["flaws"], f"attempt {attempt} began with a mixed set: {load['flaws']}"
            views = [other["files"] for other in loads if other["attempt"] == attempt]
            differing = views[0].items() ^ views[-1].items()
            assert not differing, f"attempt {attempt} began with files that differ between the ranks: {differing}"
            earlier = [save["name"] for save in saves if save["attempt"] < attempt]
            is_latest = f"step-{load['step']}/metadata" >= max(earlier, default="")
            assert is_latest or may_go_back, f"attempt {attempt} went back to step {load['step']}"
