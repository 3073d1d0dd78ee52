# The types of the compiled module. Its docstrings are in python/binding, and help() shows them.
from collections.abc import Coroutine, Generator, Iterable
from typing import Any, Literal, SupportsIndex, TypeAlias, final, overload

from typing_extensions import Self

from warpline._queries import Counter, PathInfo

# Anything with the buffer protocol, __dlpack__ or __cuda_array_interface__. Not all libraries
# declare those.
Buffer: TypeAlias = object
# A CUstream, or a stream of PyTorch's, CuPy's or any library with __cuda_stream__.
Stream: TypeAlias = Any
Op: TypeAlias = Literal["sum", "product", "min", "max", "average"]
Int: TypeAlias = SupportsIndex

__version__: str
ANY_SOURCE: int
ANY_TAG: int
_NOTE_DESTROYED_GRAPH: int

def _from_environment(timeout: float | None = None) -> Comm: ...
def _close_all(reason: str | None) -> None: ...
def _has_unheard_failure() -> bool: ...
def _setting_texts() -> dict[str, str]: ...
def _wake_reaper() -> None: ...
def _await_destroyed_graphs(seconds: float | None) -> list[int]: ...
def _read_dlpack(
    capsule: object,
) -> tuple[int, list[int], list[int] | None, int, int, int, bool]: ...

@final
class Status:
    @property
    def nbytes(self) -> int: ...
    @property
    def source(self) -> int: ...
    @property
    def tag(self) -> int: ...
    @property
    def path(self) -> str: ...

@final
class Request(Coroutine[Any, None, Status]):
    def wait(self, timeout: float | None = None) -> Status: ...
    def test(self) -> Status | None: ...
    def cancel(self, timeout: float | None = None) -> bool: ...
    def __await__(self) -> Generator[Any, None, Status]: ...
    def send(self, value: None) -> Any: ...
    def throw(self, *args: Any) -> Any: ...
    def close(self) -> None: ...
    def _time_out(self) -> None: ...
    @property
    def _comm(self) -> Comm: ...
    @property
    def _cookie(self) -> int: ...
    @property
    def _is_waited_for(self) -> bool: ...

@final
class Comm:
    @staticmethod
    def create_id(*, network: bool = False) -> str: ...
    @staticmethod
    def from_id(id: str, rank: Int, size: Int, *, timeout: float | None = None) -> Comm: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @overload
    def split(self, color: Int, key: Int = 0, *, timeout: float | None = None) -> Comm: ...
    @overload
    def split(self, color: None, key: Int = 0, *, timeout: float | None = None) -> None: ...
    def abort(self, reason: str = "") -> None: ...
    def _close_unchecked(self, reason: str | None = None) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...
    def send(
        self,
        buf: Buffer,
        dest: Int,
        tag: Int = 0,
        *,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    @overload
    def recv(
        self,
        buf: Buffer,
        source: Int,
        tag: Int = 0,
        *,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: None = None,
    ) -> Status: ...
    @overload
    def recv(
        self,
        buf: Buffer,
        source: Int,
        tag: Int = 0,
        *,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream,
    ) -> None: ...
    def isend(self, buf: Buffer, dest: Int, tag: Int = 0) -> Request: ...
    def irecv(self, buf: Buffer, source: Int, tag: Int = 0) -> Request: ...
    def probe(self, source: Int, tag: Int = 0, *, timeout: float | None = None) -> Status: ...
    def try_probe(self, source: Int, tag: Int = 0) -> Status | None: ...
    def barrier(self, *, timeout: float | None = None, stream: Stream | None = None) -> None: ...
    def ibarrier(self) -> Request: ...
    def broadcast(
        self,
        buf: Buffer,
        root: Int = 0,
        *,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def ibroadcast(self, buf: Buffer, root: Int = 0, *, max_sms: Int | None = None) -> Request: ...
    def reduce(
        self,
        buf: Buffer,
        out: Buffer | None = None,
        *,
        root: Int = 0,
        op: Op = "sum",
        factor: float | Buffer | None = None,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def ireduce(
        self,
        buf: Buffer,
        out: Buffer | None = None,
        *,
        root: Int = 0,
        op: Op = "sum",
        factor: float | Buffer | None = None,
        max_sms: Int | None = None,
    ) -> Request: ...
    def allreduce(
        self,
        buf: Buffer,
        out: Buffer | None = None,
        *,
        op: Op = "sum",
        factor: float | Buffer | None = None,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def iallreduce(
        self,
        buf: Buffer,
        out: Buffer | None = None,
        *,
        op: Op = "sum",
        factor: float | Buffer | None = None,
        max_sms: Int | None = None,
    ) -> Request: ...
    def reduce_scatter(
        self,
        buf: Buffer,
        out: Buffer | None = None,
        *,
        op: Op = "sum",
        factor: float | Buffer | None = None,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def ireduce_scatter(
        self,
        buf: Buffer,
        out: Buffer | None = None,
        *,
        op: Op = "sum",
        factor: float | Buffer | None = None,
        max_sms: Int | None = None,
    ) -> Request: ...
    def gather(
        self,
        buf: Buffer,
        out: Buffer | None = None,
        *,
        root: Int = 0,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def igather(
        self, buf: Buffer, out: Buffer | None = None, *, root: Int = 0, max_sms: Int | None = None
    ) -> Request: ...
    def allgather(
        self,
        buf: Buffer,
        out: Buffer | None = None,
        *,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def iallgather(
        self, buf: Buffer, out: Buffer | None = None, *, max_sms: Int | None = None
    ) -> Request: ...
    def scatter(
        self,
        buf: Buffer,
        out: Buffer | None = None,
        *,
        root: Int = 0,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def iscatter(
        self, buf: Buffer, out: Buffer | None = None, *, root: Int = 0, max_sms: Int | None = None
    ) -> Request: ...
    def alltoall(
        self,
        buf: Buffer,
        out: Buffer | None = None,
        *,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def ialltoall(
        self, buf: Buffer, out: Buffer | None = None, *, max_sms: Int | None = None
    ) -> Request: ...
    def alltoallv(
        self,
        buf: Buffer,
        out: Buffer | None = None,
        *,
        input_counts: Iterable[Int] | Buffer,
        output_counts: Iterable[Int] | Buffer,
        input_offsets: Iterable[Int] | Buffer | None = None,
        output_offsets: Iterable[Int] | Buffer | None = None,
        received_counts: Buffer | None = None,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def ialltoallv(
        self,
        buf: Buffer,
        out: Buffer | None = None,
        *,
        input_counts: Iterable[Int] | Buffer,
        output_counts: Iterable[Int] | Buffer,
        input_offsets: Iterable[Int] | Buffer | None = None,
        output_offsets: Iterable[Int] | Buffer | None = None,
        received_counts: Buffer | None = None,
        max_sms: Int | None = None,
    ) -> Request: ...
    def key_of(self, region: Region) -> bytes: ...
    @overload
    def wait_word(
        self,
        buf: Buffer,
        value: Int,
        *,
        offset: Int = 0,
        comparison: Literal[">=", "==", "!="] = ">=",
        source: Int = -1,
        timeout: float | None = None,
        stream: None = None,
    ) -> int: ...
    @overload
    def wait_word(
        self,
        buf: Buffer,
        value: Int,
        *,
        offset: Int = 0,
        comparison: Literal[">=", "==", "!="] = ">=",
        source: Int = -1,
        timeout: float | None = None,
        stream: Stream,
    ) -> None: ...
    def open_port(self) -> None: ...
    def check_port(self) -> None: ...
    def synchronize_port(self) -> None: ...
    def query_path(
        self, buf: Buffer, dest: Int, *, receiver: Literal["alike", "host", "gpu"] = "alike"
    ) -> PathInfo: ...
    def counters(self) -> list[Counter]: ...
    def _forfeit(self) -> None: ...
    def _take_ended(self) -> list[int]: ...
    @property
    def _queue_fd(self) -> int: ...

@final
class Region:
    def __init__(self, buf: Buffer) -> None: ...
    @staticmethod
    def allocate(nbytes: Int, *, gpu: bool = False) -> Region: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Layout:
    @staticmethod
    def pages(indices: Iterable[Int], nbytes: Int, stride: Int | None = None) -> Layout: ...
    @staticmethod
    def rows(count: Int, nbytes: Int, stride: Int) -> Layout: ...
    @staticmethod
    def extents(pairs: Iterable[tuple[Int, Int]]) -> Layout: ...
    def planes(self, count: Int, stride: Int) -> Layout: ...

@final
class Signal:
    def __init__(
        self, offset: Int, value: Int = 1, *, swap: bool = False, window: Window | None = None
    ) -> None: ...

@final
class Window:
    def __init__(self, comm: Comm, buf: Buffer | None, *, timeout: float | None = None) -> None: ...
    @staticmethod
    def from_key(comm: Comm, key: Buffer) -> Window: ...
    def nbytes(self, rank: Int) -> int: ...
    def put(
        self,
        buf: Buffer,
        rank: Int,
        offset: Int = 0,
        *,
        local: Layout | None = None,
        remote: Layout | None = None,
        signal: Signal | None = None,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def iput(
        self,
        buf: Buffer,
        rank: Int,
        offset: Int = 0,
        *,
        local: Layout | None = None,
        remote: Layout | None = None,
        signal: Signal | None = None,
    ) -> Request: ...
    def get(
        self,
        buf: Buffer,
        rank: Int,
        offset: Int = 0,
        *,
        local: Layout | None = None,
        remote: Layout | None = None,
        signal: Signal | None = None,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None: ...
    def iget(
        self,
        buf: Buffer,
        rank: Int,
        offset: Int = 0,
        *,
        local: Layout | None = None,
        remote: Layout | None = None,
        signal: Signal | None = None,
    ) -> Request: ...
    def query_put(
        self,
        buf: Buffer,
        rank: Int,
        offset: Int = 0,
        *,
        local: Layout | None = None,
        remote: Layout | None = None,
        signal: Signal | None = None,
    ) -> PathInfo: ...
    def query_get(
        self,
        buf: Buffer,
        rank: Int,
        offset: Int = 0,
        *,
        local: Layout | None = None,
        remote: Layout | None = None,
        signal: Signal | None = None,
    ) -> PathInfo: ...
    def fetch_add(
        self, value: Int, rank: Int, offset: Int = 0, *, timeout: float | None = None
    ) -> int: ...
    def swap(
        self, value: Int, rank: Int, offset: Int = 0, *, timeout: float | None = None
    ) -> int: ...
    def compare_swap(
        self, expected: Int, value: Int, rank: Int, offset: Int = 0, *, timeout: float | None = None
    ) -> int: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

@final
class End:
    @staticmethod
    def send(buf: Buffer, dest: Int, tag: Int = 0) -> End: ...
    @staticmethod
    def recv(buf: Buffer, source: Int, tag: Int = 0) -> End: ...
    def selecting(self, max_slices: Int, more_buffers: Iterable[Buffer] = ()) -> End: ...
    def unpaired(self) -> End: ...

@final
class Channel:
    @staticmethod
    def create(
        comm: Comm, ends: Iterable[End], *, timeout: float | None = None
    ) -> list[Channel]: ...
    @overload
    def fire(
        self,
        *,
        selection: Buffer | None = None,
        completion: Buffer | None = None,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: None = None,
    ) -> Status: ...
    @overload
    def fire(
        self,
        *,
        selection: Buffer | None = None,
        completion: Buffer | None = None,
        max_sms: Int | None = None,
        timeout: float | None = None,
        stream: Stream,
    ) -> None: ...
    def start(self) -> Request: ...
    def query_path(self) -> PathInfo: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

@final
class Group:
    def __init__(self, comm: Comm) -> None: ...
    def send(
        self,
        buf: Buffer,
        dest: Int,
        tag: Int = 0,
        *,
        max_sms: Int | None = None,
        timeout: float | None = None,
    ) -> Self: ...
    def recv(
        self,
        buf: Buffer,
        source: Int,
        tag: Int = 0,
        *,
        max_sms: Int | None = None,
        timeout: float | None = None,
    ) -> Self: ...
    def fire(
        self,
        channel: Channel,
        *,
        selection: Buffer | None = None,
        completion: Buffer | None = None,
        max_sms: Int | None = None,
        timeout: float | None = None,
    ) -> Self: ...
    def put(
        self,
        window: Window,
        buf: Buffer,
        rank: Int,
        offset: Int = 0,
        *,
        signal: Signal | None = None,
        max_sms: Int | None = None,
        timeout: float | None = None,
    ) -> Self: ...
    def get(
        self,
        window: Window,
        buf: Buffer,
        rank: Int,
        offset: Int = 0,
        *,
        signal: Signal | None = None,
        max_sms: Int | None = None,
        timeout: float | None = None,
    ) -> Self: ...
    def signal(
        self, window: Window, rank: Int, signal: Signal, *, timeout: float | None = None
    ) -> Self: ...
    def wait_word(
        self,
        buf: Buffer,
        value: Int,
        *,
        offset: Int = 0,
        comparison: Literal[">=", "==", "!="] = ">=",
        source: Int = -1,
        timeout: float | None = None,
    ) -> Self: ...
    def prepare(self) -> Self: ...
    def enqueue(self, stream: Stream) -> None: ...
    def start(self, stream: Stream) -> None: ...
    def wait(self, stream: Stream) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *args: object) -> None: ...

@final
class batch:
    def __enter__(self) -> None: ...
    def __exit__(self, *args: object) -> None: ...
