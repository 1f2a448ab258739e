"""Copy the file PATH from the rank SENDER to the other, over one TCP connection with no encryption or checksum."""

import os
import shutil
import socket
import sys
import time
from pathlib import Path

path, sender, rank = Path(sys.argv[1]), sys.argv[2], os.environ["RANK"]
if rank != sender:
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if rank == "0":
    connection = socket.create_server(address).accept()[0]
else:
    time.sleep(0.5)  # For rank 0 to listen.
    connection = socket.create_connection(address)
print(f"began at {time.time()}")
with connection, path.open("rb" if rank == sender else "wb") as file:
    if rank == sender:
        connection.sendfile(file)
    else:
        shutil.copyfileobj(connection.makefile("rb"), file, 2**20)
print(f"copied at {time.time()}")
