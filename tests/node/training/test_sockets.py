import socket

from rackward.node.training.sockets import open_sockets, shut


def test_shutting_ends_only_the_given_connection_and_leaves_its_descriptor():
    before = open_sockets()
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as served,
        socket.create_connection(server.getsockname()) as other,
    ):
        new = {one.descriptor: one for one in open_sockets() - before}
        assert new[server.fileno()].peer_port is None
        assert new[client.fileno()].peer_port == server.getsockname()[1]

        # The second stands for a socket that was closed, and whose number another has now.
        shut([new[client.fileno()], new[served.fileno()]._replace(descriptor=other.fileno())])

        assert client.recv(1) == served.recv(1) == b""
        assert other.send(b"x") == 1
