"""Stands in for `python ARGS`, and has the server of `warm.py` run that: proxy.py SOCKET ARGS.

It passes on its environment, folder, open files and signals, and ends as the fork ends.
"""

import marshal
import os
import signal
import socket
import sys

# The listing has its own descriptor too, which is closed by now.
files = [int(name) for name in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{name}")]
with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [b"!"], files)
    server.sendall(marshal.dumps((os.getpid(), files, sys.argv[2:], os.getcwd(), dict(os.environ))))
    for file in files:
        os.close(file)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    code = marshal.loads(server.recv(16))
if code < 0:
    os.kill(os.getpid(), signal.SIGKILL)
os._exit(code)
