"""Folders like /sys/class/infiniband, for tests to change."""

import os
import shutil
import tarfile

from support.shared import shared_data

_FILES = {"hca_type": "MT4129", "board_id": "MT_1", "fw_ver": "28.41.1000"}
_OF_PORT = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "counters/link_downed": 0}


class Tree:
    def __init__(self, root):
        self.root, self.folder = root, root / "class" / "infiniband"
        self.folder.mkdir(parents=True)

    def like_a_real_node(self):
        """An H100 node: InfiniBand on mlx5_0, 1 and 4 to 9, and Ethernet on mlx5_bond_0."""
        with tarfile.open(shared_data("infiniband/sys-class-infiniband-h100.tar.gz")) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                path = self.folder / member.name.removeprefix("./").partition("/")[2]
                _write(path, archive.extractfile(member).read().decode().strip())
        return self

    def add(self, device, layer="InfiniBand", rate=400, address="", **files):
        for name, value in (_FILES | files).items():
            _write(self.folder / device / name, value)
        self.set(device, **_OF_PORT, link_layer=layer, rate=f"{rate} Gb/sec (4X NDR)")
        if address:
            self.plug(device, address)
        return self

    def plug(self, device, address):
        for name in ("current_link_width", "max_link_width"):
            _write(self.pci(address) / name, 16)
        (self.folder / device / "device").symlink_to(self.pci(address))

    def pci(self, address):
        return self.root / "bus" / "pci" / "devices" / address

    def set(self, device, **files):
        for name, value in files.items():
            _write(self.folder / device / "ports" / "1" / name, value)

    def count(self, device, **counters):
        self.set(device, **{f"counters/{name}": value for name, value in counters.items()})

    def down(self, device):
        self.set(device, state="1: DOWN", phys_state="2: Polling", rate="10 Gb/sec (4X SDR)")

    def up(self, device, rate=400):
        self.set(device, rate=f"{rate} Gb/sec (4X NDR)", phys_state="5: LinkUp", state="4: ACTIVE")

    def remove(self, device):
        shutil.rmtree((self.folder / device).rename(self.root / "removed"))

    def stick(self, device):
        """A read of its state waits until someone writes to the path that this returns."""
        os.mkfifo(self.root / "stuck")
        return (self.root / "stuck").replace(self.folder / device / "ports" / "1" / "state")


def _write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_text(f"{value}\n")
    draft.replace(path)
