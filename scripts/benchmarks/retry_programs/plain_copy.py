"""Copy the file PATH from rank 0 to rank 1 over one TCP connection, with no encryption and no checksum."""

import os
import shutil
import socket
import sys
import time
from pathlib import Path

path, address = Path(sys.argv[1]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if os.environ["RANK"] == "0":
    with socket.create_server(address) as server, server.accept()[0] as connection, path.open("rb") as source:
        connection.sendfile(source)
else:
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    time.sleep(0.5)  # For rank 0 to listen.
    print(f"began at {time.time()}")
    with socket.create_connection(address) as connection, path.open("wb") as copy:
        shutil.copyfileobj(connection.makefile("rb"), copy, 2**20)
    print(f"copied at {time.time()}")
