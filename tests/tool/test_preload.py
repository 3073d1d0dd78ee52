"""`warpline preload nccl`, and the libnccl.so.2 that it loads, as far as they need no GPU."""

import shutil
import subprocess
import sys
import unittest
from pathlib import Path

from tool_case import TOOL, ToolCase, tool

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = TOOL.parent.parent / "lib/warpline/libnccl.so.2"
SYMBOLS = """AllGather AllGatherConfig AllReduce AllReduceConfig AlltoAll AlltoAllConfig Bcast
Broadcast BroadcastConfig CommAbort CommCount CommCuDevice CommDeregister CommDestroy CommFinalize
CommGetAsyncError CommGetUniqueId CommGrow CommInitAll CommInitRank CommInitRankConfig
CommInitRankScalable CommMemStats CommQueryProperties CommRegister CommResume CommRevoke CommShrink
CommSplit CommSuspend CommUserRank CommWindowDeregister CommWindowRegister DevCommCreate
DevCommDestroy Gather GatherConfig GetErrorString GetLastError GetLsaDevicePointer
GetLsaMultimemDevicePointer GetMultimemDeviceLeInfo GetPeerDeviceLeInfo GetPeerDevicePointer
GetUniqueId GetVersion GroupEnd GroupSimulateEnd GroupStart MemAlloc MemFree PutSignal Recv
RedOpCreatePreMulSum RedOpDestroy Reduce ReduceConfig ReduceScatter ReduceScatterConfig
ResetDebugInit Scatter ScatterConfig Send SetEncryption Signal WaitSignal WinGetUserPtr"""

# It finds the library by name, as CuPy does, and by vLLM's variable.
CLIENT = """
import ctypes, os
class Id(ctypes.Structure):
    _fields_ = [("text", ctypes.c_char * 128)]
for name in ("libnccl.so.2", os.environ["VLLM_NCCL_SO_PATH"]):
    nccl = ctypes.CDLL(name)
    nccl.ncclGetLastError.restype = ctypes.c_char_p
    version, made, comm = ctypes.c_int(), Id(), ctypes.c_void_p()
    assert nccl.ncclGetVersion(ctypes.byref(version)) == 0
    assert nccl.ncclGetUniqueId(ctypes.byref(made)) == 0
    result = nccl.ncclCommInitRank(ctypes.byref(comm), 1, made, 0)
    print(version.value, made.text[:3].decode(), result, b"CUDA" in nccl.ncclGetLastError(None))
"""

# It makes comms on a thread with no context, on one with GPU 1's, and for the other GPU from there.
SWITCHER = """
import ctypes
nccl, cuda = ctypes.CDLL("libnccl.so.2"), ctypes.CDLL("libcuda.so.1")
nccl.ncclGetLastError.restype = ctypes.c_char_p
def make(gpu):
    comm = ctypes.c_void_p()
    assert nccl.ncclCommInitAll(ctypes.byref(comm), 1, ctypes.byref(ctypes.c_int(gpu))) != 0
make(0)
cuda.cuCtxPushCurrent_v2(ctypes.c_void_p(2))
make(1)
make(0)
make(2)
print(nccl.ncclGetLastError(None).decode())
"""
ASAN_OPTIONS = {"ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0"}


class BadInput(ToolCase):
    def test_is_refused_with_the_right_form(self) -> None:
        self.assert_refused(tool("preload"), "library is required")
        self.assert_refused(tool("preload", "nccl"), "warpline preload nccl COMMAND")
        self.assert_refused(tool("preload", "python", "x.py"), "'python' cannot be preloaded")
        self.assertIn("torchrun", tool("preload", "nccl", "--help").stdout)

    @unittest.skipIf(LIBRARY.exists(), "this build has the library")
    def test_a_build_without_the_library_says_so(self) -> None:
        self.assert_refused(tool("preload", "nccl", "true"), "CUDA toolkit")


@unittest.skipUnless(LIBRARY.exists(), "it needs a build with CUDA")
class Preloading(ToolCase):
    def output_of(self, *command: str | Path, **variables: str) -> list[str]:
        result = tool("preload", "nccl", *command, **ASAN_OPTIONS, **variables)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout.splitlines()

    def launcher(self, name: str) -> Path:
        """Returns a link called mpirun to a program of that name, which prints what it is given."""
        program = self.folder / name
        program.write_text('#!/bin/sh\necho "$@"\necho "$OMPI_MCA_mca_base_env_list"\n')
        program.chmod(0o755)
        link = self.folder / "mpirun"
        link.unlink(missing_ok=True)
        link.symlink_to(program)
        return link

    def test_the_library_has_nccls_name_and_symbols_and_no_others(self) -> None:
        command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", str(LIBRARY)]
        exported = subprocess.check_output(command, text=True).split()
        self.assertEqual(sorted(exported), sorted(f"nccl{name}" for name in SYMBOLS.split()))
        dynamic = subprocess.check_output(["readelf", "--dynamic", LIBRARY], text=True)
        self.assertIn("soname: [libnccl.so.2]", dynamic)
        self.assertNotIn("libcuda", dynamic)

    def test_a_client_gets_it_and_hears_that_there_is_no_gpu(self) -> None:
        lines = self.output_of(
            sys.executable, "-c", CLIENT, NCCL_SOCKET_IFNAME="=lo", CUDA_VISIBLE_DEVICES=""
        )
        self.assertEqual(lines, ["22809 wpl 1 True"] * 2)

    def test_a_comm_is_made_on_its_gpu_and_leaves_the_thread_its_own(self) -> None:
        self.stand_in("cuda_contexts.c", "libcuda.so.1")
        lines = self.output_of(sys.executable, "-c", SWITCHER, LD_LIBRARY_PATH=str(self.folder))
        self.assertEqual(lines[:-1], ["retain 0", "push 0", "pop 0", "push 1", "push 0", "pop 0"])
        self.assertIn("there is no GPU 2 among this process's 2", lines[-1])

    def test_its_constants_and_layouts_are_nvidias(self) -> None:
        toolkit = Path(shutil.which("nvcc") or self.skipTest("there is no nvcc")).resolve()
        headers = toolkit.parent.parent / "include"
        if not (headers / "nccl.h").exists():
            self.skipTest("the CUDA toolkit has no nccl.h")

        def layout(*options: str) -> bytes:
            source, program = ROOT / "tests/tool/stand_ins/nccl_layout.cpp", self.folder / "layout"
            subprocess.run(["c++", "-std=c++20", *options, source, "-o", program], check=True)
            return subprocess.check_output(program)

        ours = layout(f"-I{ROOT}/include", f"-I{ROOT}/compat/nccl/src")
        self.assertEqual(ours, layout(f"-I{headers}", "-DNVIDIAS_HEADER"))

    def test_it_wins_over_a_programs_own_run_path_and_earlier_preloads(self) -> None:
        compiler = shutil.which("cc") or self.skipTest("there is no C compiler")
        other, program = self.folder / "libnccl.so.2", self.folder / "program"
        build = [compiler, "-x", "c", "-", "-x", "none", "-o"]
        source = "int ncclGetVersion(int* version) { *version = 1; return 0; }"
        options = ["-shared", "-fPIC", "-Wl,-soname,libnccl.so.2"]
        subprocess.run([*build, other, *options], input=source, text=True, check=True)
        source = """#include <stdio.h>
            int ncclGetVersion(int*);
            int main(void) { int v; ncclGetVersion(&v); printf("%d", v); }"""
        options = [str(other), f"-Wl,--disable-new-dtags,-rpath,{self.folder}"]
        subprocess.run([*build, program, *options], input=source, text=True, check=True)
        self.assertEqual(subprocess.check_output(program), b"1")
        self.assertEqual(self.output_of(program), ["22809"])
        self.assertEqual(self.output_of(program, LD_PRELOAD=str(other)), ["22809"])

    def test_the_command_keeps_its_words_and_its_status(self) -> None:
        self.assertEqual(
            self.output_of("--", "printf", "%s\\n", "--help", "a b"), ["--help", "a b"]
        )
        self.assertEqual(
            tool("preload", "nccl", "sh", "-c", "exit 7", **ASAN_OPTIONS).returncode, 7
        )
        missing = tool("preload", "nccl", "no-such-program")
        self.assertEqual(missing.returncode, 127)
        self.assertIn("cannot run 'no-such-program'", missing.stderr)

    def test_the_ranks_of_warpline_run_get_it(self) -> None:
        lines = self.output_of(TOOL, "run", "-n", "2", "printenv", "LD_PRELOAD")
        self.assertEqual(lines, [str(LIBRARY)] * 2)

    def test_only_open_mpi_is_told_to_forward_the_variables(self) -> None:
        told, listed = "-x LD_PRELOAD -x VLLM_NCCL_SO_PATH", "A;LD_PRELOAD;VLLM_NCCL_SO_PATH"
        self.assertEqual(self.output_of(self.launcher("mpiexec.hydra"), "a"), ["a", ""])
        mpirun = self.launcher("orterun")
        self.assertEqual(self.output_of(mpirun, "a", ":", "b"), [f"{told} a : {told} b", ""])
        self.assertEqual(self.output_of(mpirun, "a", OMPI_MCA_mca_base_env_list="A"), ["a", listed])
        self.assertEqual(
            self.output_of(mpirun, "--mca", "mca_base_env_list", "A", "a"),
            [f"--mca mca_base_env_list {listed} a", ""],
        )


if __name__ == "__main__":
    unittest.main()
