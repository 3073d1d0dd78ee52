"""`warpline doctor` on made-up machines and on this one, and `warpline settings`."""

import json
import os
import re
import shutil
import unittest
from pathlib import Path
from typing import Any

from machine_tree import (
    ACS_REDIRECTS,
    CLOSED_DRIVER,
    INFINIBAND,
    IPV4_GID,
    LINK_LOCAL_GID,
    MELLANOX,
    Machine,
)
from tool_case import IS_SOFT_ROCE_GUEST, WITHOUT_RDMA, ToolCase, tool

DOCS = Path(__file__).resolve().parents[2] / "docs"
GPU, OTHER_GPU = "0000:13:00.0", "0000:93:00.0"
GPU_FOLDER = f"sys/bus/pci/devices/{GPU}"
SWITCH_PORTS = ["0000:12:00.0", "0000:12:01.0"]


class DoctorCase(ToolCase):
    def examine(self, *arguments: str | Path, **variables: str) -> Any:
        """Also checks what holds for every answer."""
        result = tool("doctor", "--json", *arguments, **variables)
        self.assertEqual(result.stderr, "")
        self.answer = json.loads(result.stdout)
        self.assertEqual(self.answer["format_version"], 1)
        statuses = [finding["status"] for finding in self.answer["findings"]]
        self.assertEqual(result.returncode, int("problem" in statuses))
        manual = (DOCS / "troubleshooting.md").read_text()
        for finding in self.answer["findings"]:
            self.assertTrue(f"`{finding['check']}`" in manual, finding)
            if finding["status"] not in ("ok", "unknown"):
                self.assertTrue(finding["cost"] and finding["fix"], finding)
        return self.answer

    def checks_with(self, *statuses: str) -> set[str]:
        return {each["check"] for each in self.answer["findings"] if each["status"] in statuses}

    def assert_found(self, check: str, status: str, words: str = "", *subjects: str) -> None:
        found = [each for each in self.answer["findings"] if each["check"] == check]
        matches = [each for each in found if each["status"] == status and words in each["summary"]]
        self.assertTrue(matches, found)
        if subjects:
            self.assertEqual(matches[0]["subjects"], list(subjects))


class MadeUpMachines(DoctorCase):
    def setUp(self) -> None:
        super().setUp()
        self.machine = Machine(self.folder / "a machine")

    def look(self) -> Any:
        return self.examine("--sysroot", self.machine.root)

    def add_pair(self, bus: int = 0x10, name: str = "mlx5_0", acs: int = 0, **nic: Any) -> None:
        gpu_slot, nic_slot = self.machine.add_switch(bus, acs)
        self.machine.add_gpu(gpu_slot)
        self.machine.add_nic(nic_slot, name, **nic)

    def make_good_server(self) -> None:
        self.add_pair()
        self.add_pair(0x90, "mlx5_1")
        self.machine.load("nvidia_peermem")
        self.machine.load("gdrdrv")
        self.machine.write("proc/812/comm", "nvidia-cuda-mps")

    def test_good_server_has_nothing_to_fix(self) -> None:
        self.make_good_server()
        answer = self.look()
        self.assertEqual(self.checks_with("note", "warning", "problem"), set())
        self.assertEqual(self.checks_with("unknown"), {"gpudirect", "on_demand_paging"})
        self.assert_found("distance", "ok", "mlx5_1, is on its PCI switch", OTHER_GPU)
        self.assert_found("bar1", "ok", "128 GiB", GPU, OTHER_GPU)
        self.assertEqual((answer["gpu_driver"], answer["paths"]), ("580.82.07", None))
        self.assertEqual([gpu["name"] for gpu in answer["gpus"]], ["NVIDIA H100"] * 2)
        self.assertEqual(answer["nics"][1]["pci"]["bus_id"], "0000:94:00.0")

    def test_tree_is_drawn_and_the_paths_come_last(self) -> None:
        self.add_pair()
        self.machine.add_switch(0x90)
        text = tool("doctor", "--sysroot", self.machine.root).stdout
        self.assertIn(
            """
  machine: processors 0-3, NUMA 0-1
  |- package: processors 0-1, NUMA 0
  |  `- host bridge
  |     `- 0000:10:01.0 bridge
  |        `- 0000:11:00.0 bridge
  |           |- 0000:12:00.0 bridge
  |           |  `- 0000:13:00.0 GPU NVIDIA H100
  |           `- 0000:12:01.0 bridge
  |              `- 0000:14:00.0 NIC mlx5_0
  `- package: processors 2-3, NUMA 1
""",
            text,
        )
        self.assertIn("GID 0: fe80::202:c9ff:fe00:1, IB/RoCE v1", text)
        self.assertRegex(text, r"note +mps .*off\n +Cost: .*\n(.*\n)? +Fix: ")
        self.assertTrue(text.endswith("Paths\n  unknown: no transfer was run\n"), text)

    def test_server_as_it_was_delivered(self) -> None:
        self.machine.iommu = "DMA-FQ"
        gpu_slot, nic_slot = self.machine.add_switch(0x10, ACS_REDIRECTS)
        self.machine.add_gpu(gpu_slot, bar1=256 << 20, lanes=4)
        self.machine.add_nic(nic_slot, "mlx5_0")
        self.machine.write("proc/driver/nvidia/version", CLOSED_DRIVER)
        self.machine.write("proc/sys/kernel/yama/ptrace_scope", 2)
        self.machine.limit_locked_memory(65536)
        self.look()
        self.assert_found("acs", "warning", "redirects", *SWITCH_PORTS)
        self.assert_found("iommu", "warning", "translates", GPU, "mlx5_0")
        self.assert_found("bar1", "warning", "256 MiB")
        self.assert_found("pci_link", "warning", "4 of its 16 lanes", GPU)
        self.assert_found("gpudirect", "warning", "neither")
        self.assert_found("dma_buf", "note", "proprietary")
        self.assert_found("locked_memory", "warning", "64 KiB")
        self.assert_found("ptrace", "warning", "is 2")
        self.assertEqual(self.checks_with("note"), {"mps", "gdrcopy", "dma_buf", "peer_memory"})

    def test_old_kernel_needs_the_peer_memory_module(self) -> None:
        self.add_pair()
        self.machine.write("proc/sys/kernel/osrelease", "5.4.0-150-generic")
        self.look()
        self.assert_found("dma_buf", "note", "too old")
        self.assert_found("gpudirect", "warning")
        self.machine.write("sys/kernel/mm/memory_peers/nv_mem/version", "1.3")
        self.look()
        self.assert_found("peer_memory", "ok", "nv_peer_mem")
        self.assertNotIn("gpudirect", self.checks_with("warning"))

    def test_distance_is_to_the_nearest_active_nic(self) -> None:
        self.add_pair(state="1: DOWN", acs=ACS_REDIRECTS)
        self.machine.add_nic(self.machine.add_switch(0x90)[0], "mlx5_1")
        self.look()
        self.assert_found("distance", "warning", "mlx5_1, is on another processor package")
        self.assert_found("port", "note", "down (Polling)", "mlx5_0:1")
        self.assertNotIn("acs", self.checks_with("warning"))
        self.machine.add_nic(self.machine.add_switch(0x20)[0], "mlx5_2")
        self.look()
        self.assert_found("distance", "note", "mlx5_2, is on another host bridge")

    def test_fabrics_that_are_not_ready(self) -> None:
        link_local = [(LINK_LOCAL_GID, "IB/RoCE v1"), (LINK_LOCAL_GID, "RoCE v2")]
        self.add_pair(state="2: INIT")
        self.add_pair(0x20, "mlx5_1", roce_gids=link_local)
        self.add_pair(0x30, "mlx5_2", roce_gids=[*link_local, (IPV4_GID, "RoCE v2")])
        gids = self.look()["nics"][2]["ports"][0]["gids"]
        self.assert_found("port", "warning", "not active", "mlx5_0:1")
        self.assert_found("gid", "warning", "link-local", "mlx5_1:1")
        self.assert_found("gid", "ok", "", "mlx5_2:1")
        self.assertEqual(
            gids[2:],
            [{"index": 2, "address": "::ffff:192.0.2.1", "type": "RoCE v2", "interface": "eth2"}],
        )

    def test_container_without_devices_or_rights(self) -> None:
        self.add_pair(acs=ACS_REDIRECTS)
        shutil.rmtree(self.machine.root / "dev/infiniband")
        for config in self.machine.root.glob("sys/bus/pci/devices/*/config"):
            config.write_bytes(config.read_bytes()[:64])
        self.machine.write("proc/self/cgroup", "0::/pod/container")
        self.machine.write("sys/fs/cgroup/pod/cpu.max", "150000 100000")
        self.machine.write("sys/fs/cgroup/pod/container/cpu.max", "max 100000")
        self.look()
        self.assert_found("acs", "unknown", "", *SWITCH_PORTS)
        self.assert_found("port", "warning", "/dev/infiniband")
        self.assert_found("processors", "warning", "the time of 1.5")

    def test_only_the_first_user_namespace_lifts_the_locked_memory_limit(self) -> None:
        self.add_pair()
        self.machine.limit_locked_memory(8 << 20)
        self.machine.write("proc/self/status", "CapEff:\t000001ffffffffff")
        self.look()
        self.assert_found("locked_memory", "ok", "CAP_IPC_LOCK")
        self.machine.write("proc/self/uid_map", "         0       1000          1")
        self.look()
        self.assert_found("locked_memory", "warning", "8 MiB")

    def test_nics_that_need_libfabric(self) -> None:
        self.machine.write("sys/class/cxi/cxi0/uevent", "")
        self.look()
        self.assert_found("libfabric", "unknown", "needs libfabric", "cxi0")
        self.assertNotIn("rdma", self.checks_with("note", "unknown"))
        self.machine = Machine(self.folder / "another")
        self.add_pair(name="rdmap0s6", driver="efa")
        self.look()
        self.assert_found("libfabric", "unknown", "needs libfabric", "rdmap0s6")

    def test_cards_without_their_drivers(self) -> None:
        self.machine.iommu = "off"
        gpu_slot, nic_slot = self.machine.add_switch(0x10)
        self.machine.add_gpu(gpu_slot, driver="nouveau")
        self.machine.add_gpu(self.machine.add_switch(0x90)[0], driver=None)
        self.machine.add_card(nic_slot, MELLANOX, INFINIBAND, "mlx5_core")
        self.machine.write("proc/sys/kernel/yama/ptrace_scope", 1)
        self.look()
        self.assert_found("gpu", "problem", "nouveau", GPU)
        self.assert_found("gpu", "problem", "no driver", OTHER_GPU)
        self.assert_found("rdma", "warning", "no RDMA device", "0000:14:00.0")
        self.assert_found("iommu", "ok", "off")
        self.assert_found("ptrace", "note", "is 1")

    def test_nothing_that_is_hidden_is_called_good(self) -> None:
        (self.folder / "proc").mkdir()
        answer = self.examine("--sysroot", self.folder)
        self.assertEqual({finding["status"] for finding in answer["findings"]}, {"unknown"})
        self.assertEqual((answer["topology"], answer["kernel"]), (None, None))

    def test_files_that_make_no_sense(self) -> None:
        self.add_pair()
        root = self.machine.root
        circle = bytearray((root / f"sys/bus/pci/devices/{SWITCH_PORTS[0]}/config").read_bytes())
        circle[0x100:0x104] = (0x100 << 20 | 1).to_bytes(4, "little")
        self.machine.write(f"sys/bus/pci/devices/{SWITCH_PORTS[0]}/config", bytes(circle))
        self.machine.write(f"proc/driver/nvidia/gpus/{GPU}/information", b"Model: \x1b[2J\xff{}")
        self.machine.write(f"{GPU_FOLDER}/resource", "0 0 0 0x5 0x1")
        self.machine.write(f"{GPU_FOLDER}/iommu_group/type", "")
        self.machine.write("proc/self/status", "Cpus_allowed_list: 9-1")
        (root / "proc/self/limits").unlink()
        os.mkfifo(root / "proc/self/limits")
        self.assertEqual(self.look()["gpus"][0]["name"], "?[2J\ufffd{}")
        self.assert_found("acs", "unknown", "", SWITCH_PORTS[0])
        unknown = {"bar1", "iommu", "processors", "locked_memory"}
        self.assertLessEqual(unknown, self.checks_with("unknown"))

    def test_bad_input_is_named(self) -> None:
        for root in ("", "absent", str(self.folder)):
            self.assert_refused(tool("doctor", "--sysroot", root), "--sysroot")
        self.assert_refused(tool("doctor", "--jsno"), "--jsno")


class ThisMachine(DoctorCase):
    def setUp(self) -> None:
        if any(Path("/sys/class/infiniband").glob("*")):
            self.skipTest("the doctor would open this machine's RDMA devices")
        super().setUp()

    def paths(self, transfer: str) -> tuple[Any, Any]:
        (route,) = (each for each in self.answer["paths"] if each["transfer"] == transfer)
        return route["local"], route["network"]

    def test_paths_follow_the_settings(self) -> None:
        self.examine(WARPLINE_EAGRE_LIMIT="1")
        self.assertEqual(self.paths("message, 8 B"), (["shm/inline"], ["tcp/inline"]))
        self.assert_found("transfers", "ok")
        self.assert_found("settings", "warning", "did you mean WARPLINE_EAGER_LIMIT")
        self.examine(WARPLINE_TRANSPORT="shm", WARPLINE_SINGLE_COPY="off")
        self.assertEqual(self.paths("message, 3 MiB, direct"), (["shm/buffered"], None))

    def test_says_why_the_network_was_not_tried(self) -> None:
        text = tool("doctor", WARPLINE_TRANSPORT="shm").stdout
        self.assertIn("The network was not tried: WARPLINE_TRANSPORT", text)

    def test_bad_setting_is_a_problem(self) -> None:
        self.assertIsNone(self.examine(WARPLINE_SPIN="soon")["paths"])
        self.assert_found("settings", "problem", 'WARPLINE_SPIN="soon"')

    def test_refused_reads_are_noticed(self) -> None:
        self.examine(**self.spoiling_readv("refuse"))
        self.assert_found("ptrace", "warning")
        self.assertEqual(self.paths("message, 3 MiB, direct")[0], ["shm/buffered"])

    def with_cuda(self, mode: str) -> None:
        if "no CUDA support" in tool("bench", "latency", "--memory=cuda", "--time=1ms").stderr:
            self.skipTest("this build has no CUDA support")
        self.stand_in("cuda.c", "libcuda.so.1")
        self.examine(LD_LIBRARY_PATH=str(self.folder), STAND_IN_CUDA=mode, **WITHOUT_RDMA)

    def test_what_the_cuda_driver_says(self) -> None:
        gpus = ("00ab:00:00.0", "00ab:01:00.0")
        self.with_cuda("mps")
        self.assert_found("gpu_driver", "ok", "CUDA 12.4")
        self.assert_found("gpu", "problem", "out of memory", *gpus)
        self.assert_found("mps", "ok", "", *gpus)
        self.assert_found("dma_buf", "ok", "", *gpus)
        self.assert_found("bar1", "unknown", "", *gpus)
        self.assert_found("peer_access", "warning", gpus[0], gpus[1])
        self.with_cuda("old")
        self.assert_found("gpu", "problem", "Stand-in, compute capability 7.0")
        self.assert_found("dma_buf", "note")
        self.assertNotIn("mps", self.checks_with("ok"))

    def test_cuda_driver_that_fails_or_crashes(self) -> None:
        self.with_cuda("mismatch")
        self.assert_found("gpu_driver", "problem", "the versions differ (CUDA error 803)")
        self.with_cuda("crash")
        self.assert_found("gpu_driver", "problem", "crashed")


@unittest.skipUnless(IS_SOFT_ROCE_GUEST, "it needs scripts/with_softroce.sh")
class SoftRoce(DoctorCase):
    def test_ports_are_read_and_tried(self) -> None:
        answer = self.examine(WARPLINE_NIC="rxe0")
        addresses = [gid["address"] for gid in answer["nics"][0]["ports"][0]["gids"]]
        self.assertIn("::ffff:192.0.2.1", addresses)
        self.assert_found("port", "ok", "active, Ethernet", "rxe0:1", "rxe1:1")
        self.assert_found("gid", "ok")
        self.assert_found("on_demand_paging", "note")
        self.assertEqual(answer["paths"][0]["network"], ["verbs/inline"])


class Settings(ToolCase):
    def test_lists_what_the_manual_does(self) -> None:
        listed = json.loads(tool("settings", "--json").stdout)["settings"]
        manual = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", (DOCS / "settings.md").read_text(), re.M)
        self.assertEqual({each["name"]: each["value"] for each in listed}, dict(manual))
        self.assertTrue(all(each["meaning"].endswith(".") for each in listed))

    def test_shows_changes_and_misspellings(self) -> None:
        result = tool("settings", WARPLINE_SPIN=" 2ms", WARPLINE_STRIKT="1", WARPLINE_SECRET="hush")
        self.assertIn("WARPLINE_SPIN = 2ms  (default: 1 ms)\n    How long", result.stdout)
        self.assertIn("WARPLINE_LOG = off\n", result.stdout)
        self.assertEqual(result.stderr.count("did you mean WARPLINE_STRICT"), 1)
        self.assertNotIn("hush", result.stdout + result.stderr)
        self.assertIn("did you mean", tool("settings", WARPLINE_STRIKT="1", WARPLINE_LOG="").stderr)

    def test_bad_value_is_named(self) -> None:
        self.assert_refused(tool("settings", WARPLINE_EAGER_LIMIT="1G"), "WARPLINE_EAGER_LIMIT")


if __name__ == "__main__":
    unittest.main()
