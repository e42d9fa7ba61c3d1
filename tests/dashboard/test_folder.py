import socket

from capneg_ops.admin.folder import Folder, Ports, new_state
from capneg_ops.stack.network import Exposure, free_ports
from capneg_ops.stack.supervisor import Archiving, Stack


def test_a_folder_gets_a_port_and_a_token_and_keeps_them(tmp_path, caplog):
    folder = Folder(tmp_path)
    folder.write(
        new_state(Ports(*free_ports(2), ())), "nats://127.0.0.1", "redis://127.0.0.1", None
    )

    def opened():
        Stack(folder, 1, Exposure(), Archiving())
        state = folder.read_state()
        return state.ports.dashboard, state.dashboard_token

    port, token = opened()
    assert len(token) >= 32
    assert opened() == (port, token)
    with socket.create_server(("127.0.0.1", port)):
        moved, same = opened()
    assert (moved != port, same) == (True, token)
    assert f"the dashboard moves to {moved}" in caplog.text
