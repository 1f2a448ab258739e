"""Traffic between nodes: each serves its checkpoints over HTTP, read-only, to whoever has the job's token."""

import hmac
import os
import shutil
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from pathlib import Path, PurePosixPath
from socketserver import ThreadingTCPServer
from typing import IO, Any, Dict, Iterator, List
from urllib.parse import quote, unquote

from .folder import CHUNK
from .merging import CHECKPOINTS, SYNC

SILENT_SECONDS = 20


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128


class Peers:
    """`addresses` has each node's host and port."""

    def __init__(self, addresses: Dict[str, List[Any]], token: str) -> None:
        self.nodes = list(addresses)
        self._addresses = addresses
        self._token = token

    def serve(self, node: str, job_folder: Path) -> None:
        """Start this node's server, which runs for as long as the process does."""
        token = self._token.encode()

        class Handler(BaseHTTPRequestHandler):
            timeout = SILENT_SECONDS

            def do_GET(self) -> None:
                parts = PurePosixPath(unquote(self.path[1:], errors="surrogateescape")).parts
                is_shared = parts[:1] in [(CHECKPOINTS,), (SYNC,)] and ".." not in parts
                if not (is_shared and hmac.compare_digest(self.headers.get("Authorization", "").encode(), token)):
                    return self.send_error(403)
                if not job_folder.joinpath(*parts).is_file():
                    return self.send_error(404)
                with suppress(OSError), job_folder.joinpath(*parts).open("rb") as source:
                    self.send_response(200)
                    self.send_header("Content-Length", str(os.fstat(source.fileno()).st_size))
                    self.end_headers()
                    shutil.copyfileobj(source, self.wfile, CHUNK)
                return None

            def log_message(self, *_: Any) -> None:
                """Keep requests out of the log."""

        host, port = self._addresses[node]
        threading.Thread(target=Server((host, port), Handler).serve_forever, daemon=True).start()

    @contextmanager
    def open(self, node: str, path: str) -> Iterator[IO[bytes]]:
        """Read a file of that node's job folder. Every error is raised as OSError."""
        host, port = self._addresses[node]
        try:
            with closing(HTTPConnection(host, port, timeout=SILENT_SECONDS)) as connection:
                connection.request("GET", "/" + quote(os.fsencode(path)), headers={"Authorization": self._token})
                response = connection.getresponse()
                if response.status != 200:
                    raise FileNotFoundError(f"{node} answered {response.status} for {path}")
                yield response
        except HTTPException as error:
            raise ConnectionError(repr(error)) from error

    def address(self, node: str) -> str:
        return ":".join(map(str, self._addresses[node]))
