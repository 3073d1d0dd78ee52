"""Writes the /sys, /proc and /dev of a made-up machine, as Linux lays them out."""

import os
import struct
from pathlib import Path

GIB = 1 << 30
NVIDIA, MELLANOX, BROADCOM = 0x10DE, 0x15B3, 0x1000
CONTROLLER_3D, INFINIBAND, BRIDGE = 0x0302, 0x0207, 0x0604
ACS_REDIRECTS = 0x1D  # What Linux sets when it uses an IOMMU.
OPEN_DRIVER = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.82.07  Release Build"
CLOSED_DRIVER = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.54.03  Tue Jun  6 2023"
UNUSED_GID = ":".join(["0000"] * 8)
LINK_LOCAL_GID = "fe80:0000:0000:0000:0202:c9ff:fe00:0001"
IPV4_GID = "0000:0000:0000:0000:0000:ffff:c000:0201"


class Machine:
    """Two packages of two cores, with no device yet, and set up well."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.iommu = "identity"
        self.write("proc/sys/kernel/osrelease", "6.8.0-45-generic")
        self.write("proc/sys/kernel/yama/ptrace_scope", "0")
        self.write("proc/self/status", "CapEff:\t0000000000000000\nCpus_allowed_list:\t0-3")
        self.write("proc/self/uid_map", "         0          0 4294967295")
        self.write("sys/module/kernel/uevent", "")
        self.write("dev/null", "")
        (root / "sys/kernel/iommu_groups").mkdir(parents=True)
        self.limit_locked_memory("unlimited")
        self.write("sys/devices/system/cpu/online", "0-3")
        for cpu in range(4):
            folder = f"sys/devices/system/cpu/cpu{cpu}/topology"
            self.write(f"{folder}/physical_package_id", cpu // 2)
            self.write(f"{folder}/core_id", cpu % 2)
            self.write(f"{folder}/core_cpus", f"{1 << cpu:x}")
            self.write(f"{folder}/package_cpus", self.cpus_of(cpu // 2))
        for node in range(2):
            self.write(f"sys/devices/system/node/node{node}/cpumap", self.cpus_of(node))

    @staticmethod
    def cpus_of(package: int) -> str:
        return f"{3 << 2 * package:x}"

    def write(self, path: str | Path, content: object) -> None:
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())

    def link(self, path: str | Path, target: str | Path) -> None:
        link = self.root / path
        link.parent.mkdir(parents=True, exist_ok=True)
        (self.root / target).mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(self.root / target, link.parent))

    def limit_locked_memory(self, limit: object) -> None:
        self.write("proc/self/limits", f"Max locked memory         {limit}  {limit}  bytes     ")

    def add_pci(self, above: Path, bus_id: str, vendor: int, kind: int, config: bytes) -> Path:
        """A host bridge's buses from 0x80 on belong to the second package."""
        folder = above / bus_id
        self.write(folder / "config", config)
        self.write(folder / "vendor", f"{vendor:#06x}")
        self.write(folder / "device", "0x1234")
        self.write(folder / "class", f"{kind << 8:#08x}")
        self.write(folder / "local_cpus", self.cpus_of(int(bus_id[5:7], 16) >> 7))
        self.link(f"sys/bus/pci/devices/{bus_id}", folder)
        return folder

    def add_bridge(self, above: Path, bus_id: str, buses: range, acs: int | None) -> Path:
        config = bytearray(4096)
        config[0x0A:0x0C] = struct.pack("<H", BRIDGE)
        config[0x0E] = 1
        config[0x18:0x1B] = int(bus_id[5:7], 16), buses[0], buses[-1]
        # Error reporting comes first in the list of extended capabilities.
        config[0x100:0x104] = struct.pack("<I", 0x0001 | (0 if acs is None else 0x148 << 20))
        config[0x148:0x150] = struct.pack("<IHH", 0x000D, 0x5F, acs or 0)
        return self.add_pci(above, bus_id, BROADCOM, BRIDGE, bytes(config))

    def add_switch(self, bus: int, acs: int = 0) -> list[tuple[Path, str]]:
        """A host bridge, a root port and a switch. Returns its two slots."""
        host = Path(f"sys/devices/pci0000:{bus:02x}")
        port = self.add_bridge(host, f"0000:{bus:02x}:01.0", range(bus + 1, bus + 5), acs)
        upstream = self.add_bridge(port, f"0000:{bus + 1:02x}:00.0", range(bus + 2, bus + 5), None)
        slots = []
        for slot, below in enumerate((bus + 3, bus + 4)):
            bus_id = f"0000:{bus + 2:02x}:{slot:02x}.0"
            downstream = self.add_bridge(upstream, bus_id, range(below, below + 1), acs)
            slots.append((downstream, f"0000:{below:02x}:00.0"))
        return slots

    def add_card(
        self, slot: tuple[Path, str], vendor: int, kind: int, driver: str | None, lanes: int = 16
    ) -> Path:
        folder = self.add_pci(*slot, vendor, kind, bytes(4096))
        self.write(folder / "current_link_width", lanes)
        self.write(folder / "max_link_width", 16)
        if driver:
            self.link(folder / "driver", f"sys/bus/pci/drivers/{driver}")
        if self.iommu != "off":
            group = f"sys/kernel/iommu_groups/{int(slot[1][5:7], 16)}"
            self.link(folder / "iommu_group", group)
            self.write(f"{group}/type", self.iommu)
        return folder

    def add_gpu(
        self,
        slot: tuple[Path, str],
        bar1: int = 128 * GIB,
        driver: str | None = "nvidia",
        lanes: int = 16,
    ) -> None:
        folder = self.add_card(slot, NVIDIA, CONTROLLER_3D, driver, lanes)
        bars = [(0xA0000000, 16 << 20), (1 << 45, bar1)]
        lines = [f"{start:#018x} {start + size - 1:#018x} {0x14220C:#018x}" for start, size in bars]
        self.write(folder / "resource", "\n".join(lines))
        if driver == "nvidia":
            self.write("proc/driver/nvidia/version", OPEN_DRIVER)
            self.write(f"proc/driver/nvidia/gpus/{slot[1]}/information", "Model: \t\t NVIDIA H100")

    def add_nic(
        self,
        slot: tuple[Path, str],
        name: str,
        state: str = "4: ACTIVE",
        roce_gids: list[tuple[str, str]] | None = None,
        driver: str = "mlx5_core",
    ) -> None:
        card = self.add_card(slot, MELLANOX, INFINIBAND, driver)
        folder = card / "infiniband" / name
        self.link(f"sys/class/infiniband/{name}", folder)
        self.link(folder / "device", card)
        self.write(folder / "fw_ver", "28.39.1002")
        self.write(f"sys/class/infiniband_verbs/uverbs{name[-1]}/ibdev", name)
        self.write(f"dev/infiniband/uverbs{name[-1]}", "")
        port = folder / "ports" / "1"
        self.write(port / "state", state)
        self.write(port / "phys_state", "2: Polling" if "DOWN" in state else "5: LinkUp")
        self.write(port / "rate", "400 Gb/sec (4X NDR)")
        self.write(port / "link_layer", "Ethernet" if roce_gids else "InfiniBand")
        for index in range(6):
            self.write(port / "gids" / str(index), UNUSED_GID)
        for index, (gid, kind) in enumerate(roce_gids or [(LINK_LOCAL_GID, "IB/RoCE v1")]):
            self.write(port / "gids" / str(index), gid)
            self.write(port / "gid_attrs" / "types" / str(index), kind)
            if roce_gids:
                self.write(port / "gid_attrs" / "ndevs" / str(index), "eth2")

    def load(self, module: str) -> None:
        self.write(f"sys/module/{module}/version", "1")
