"""The client of the stand-in for ssh, run as `dial.py SOCKET LAUNCHER NODE LINE`.

It hands its three streams to the network, and exits with the status that comes back.
"""

import _socket
import os
import sys

if __name__ == "__main__":
    network = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    network.connect(sys.argv[1])
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
    request = os.fsencode("\0".join(sys.argv[2:]))
    network.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
    os.closerange(0, 3)
    os._exit((network.recv(1) or b"\xff")[0])
