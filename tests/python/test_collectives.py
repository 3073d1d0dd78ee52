import numpy as np
import pytest

import warpline
from ranks import together

REDUCTIONS = {"sum": np.sum, "product": np.prod, "min": np.min, "max": np.max, "average": np.mean}
PARTICLE = np.dtype([("id", "i4"), ("position", "f4", 2)])
TYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]


@pytest.fixture(params=["blocking", "started"])
def call(request):
    if request.param == "blocking":
        return lambda comm, name, *args, **options: getattr(comm, name)(*args, **options)
    return lambda comm, name, *args, **options: getattr(comm, "i" + name)(*args, **options).wait()


def values_of(rank, count, dtype=np.float32):
    return (np.arange(count) % 97 + 100 * rank).astype(dtype)


def test_every_type_and_reduction(trio):
    def body(comm):
        for dtype in TYPES:
            # The sign tells a signed type from an unsigned one.
            rows = np.array([[1, -1 if dtype[0] != "u" else 200], [2, 1], [3, 0]], dtype)
            for op, reference in REDUCTIONS.items():
                mine = rows[comm.rank].copy()
                comm.allreduce(mine, op=op)
                assert (mine == reference(rows, axis=0).astype(dtype)).all(), (dtype, op)

    together(trio, body)


class Disguised:
    """Shows unsigned integers as the bits of a type that NumPy lacks, as ml_dtypes' arrays do."""

    def __init__(self, codes, dtype):
        self.codes = np.array(codes, "u2" if dtype == "bfloat16" else "u1")
        self.dtype = dtype
        typestr = f"<V{self.codes.itemsize}"
        self.__array_interface__ = self.codes.__array_interface__ | {"typestr": typestr}


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_numbers_have_sums_and_an_average(pair, dtype):
    def body(comm):
        mine, out = np.array([1 + 2j, 4j * comm.rank], dtype), np.zeros((3, 2), dtype)
        comm.allreduce(mine, out[0])
        comm.allreduce(mine, out[1], op="average")
        comm.allreduce(mine, out[2], factor=np.ones(1, mine.real.dtype) if comm.rank else 3 + 0j)
        assert out.tolist() == [[2 + 4j, 4j], [1 + 2j, 2j], [4 + 8j, 4j]]
        with pytest.raises(warpline.Error, match=f"{mine.dtype} has no maximum"):
            comm.allreduce(mine, op="max")

    together(pair, body)


@pytest.mark.parametrize(
    ("dtype", "one", "two", "largest"),
    [("float8_e4m3fn", 0x38, 0x40, 0x7E), ("float8_e5m2", 0x3C, 0x40, 0x7B)],
)
def test_floats_of_8_bits_are_summed_and_saturate(pair, dtype, one, two, largest):
    def body(comm):
        values = Disguised([one, largest], dtype)
        comm.allreduce(values)
        assert values.codes.tolist() == [two, largest]

    together(pair, body)


@pytest.mark.parametrize("dtype", TYPES)
def test_each_rank_has_its_own_factor(trio, call, dtype):
    def body(comm):
        factor = [2, np.float32(3), np.array([5], dtype)][comm.rank]
        mine = np.array([1, 2, 3], dtype) + comm.rank
        out, part, at_root = np.zeros(3, dtype), np.zeros(1, dtype), np.zeros(3, dtype)
        call(comm, "allreduce", mine, out, factor=factor)
        call(comm, "reduce_scatter", mine, part, factor=factor, max_sms=4)
        call(comm, "reduce", mine, at_root, root=1, factor=factor)
        assert out.tolist() == [23, 33, 43] and part[0] == out[comm.rank]
        assert (at_root == (out if comm.rank == 1 else 0)).all() and mine[0] == 1 + comm.rank

    together(trio, body)


@pytest.mark.parametrize(
    ("dtype", "one", "codes", "too_large"),
    [
        ("bfloat16", 0x3F80, {1 / 3: 0x3EAB, -2: 0xC000, 0: 0, 1 + 2**-8: 0x3F80}, 4e38),
        ("float8_e4m3fn", 0x38, {1.1875: 0x3A, 1.99: 0x40, -448: 0xFE, 2**-9: 1, 2**-10: 0}, 465),
        ("float8_e5m2", 0x3C, {0.3: 0x35, 57344: 0x7B, -(2**-16): 0x81}, 61440),
    ],
)
def test_a_factor_is_rounded_to_the_type(alone, dtype, one, codes, too_large):
    for factor, code in codes.items():
        values = Disguised([one], dtype)
        alone.allreduce(values, factor=factor)
        assert values.codes.tolist() == [code], factor
    with pytest.raises(warpline.Error, match=f"no finite value of {dtype}"):
        alone.allreduce(values, factor=too_large)


@pytest.mark.parametrize("part", [2, 30_000])
def test_reductions(trio, call, part):
    total = sum(values_of(rank, 3 * part) for rank in range(3))

    def body(comm):
        mine, own = values_of(comm.rank, 3 * part), slice(comm.rank * part, (comm.rank + 1) * part)
        mine.flags.writeable = False
        out = np.zeros_like(mine)
        call(comm, "allreduce", mine, out)
        assert (out == total).all()

        out = np.zeros_like(mine)
        call(comm, "reduce", mine, out, root=1)
        assert (out == (total if comm.rank == 1 else 0)).all()
        both = mine.copy() if comm.rank == 2 else mine
        call(comm, "reduce", both, root=2)
        assert (both == (total if comm.rank == 2 else mine)).all()

        out, both = np.zeros(part, np.float32), mine.copy()
        call(comm, "reduce_scatter", mine, out)
        call(comm, "reduce_scatter", both)
        assert (out == total[own]).all() and (both[own] == total[own]).all()

    together(trio, body)


@pytest.mark.parametrize("dtype", [np.int64, np.int16, np.complex128])
def test_those_that_only_move(trio, call, dtype):
    rows = np.stack([values_of(rank, 6, dtype) for rank in range(3)])

    def body(comm):
        rank, mine = comm.rank, rows[comm.rank]
        call(comm, "barrier")
        buf = mine.copy()
        call(comm, "broadcast", buf, root=2)
        assert (buf == rows[2]).all()

        out, both = np.zeros_like(rows), np.zeros_like(rows)
        both[rank] = mine
        call(comm, "allgather", mine, out)
        call(comm, "allgather", both)
        assert (out == rows).all() and (both == rows).all()

        out = np.zeros_like(rows) if rank == 1 else None
        call(comm, "gather", mine, out, root=1)
        assert rank != 1 or (out == rows).all()

        out = np.zeros_like(mine)
        call(comm, "scatter", rows if rank == 1 else None, out, root=1)
        assert (out == mine).all()
        both = rows.copy() if rank == 0 else np.zeros_like(mine)
        call(comm, "scatter", both)
        assert (both == (rows if rank == 0 else mine)).all()

        out, both = np.zeros_like(mine), mine.copy()
        call(comm, "alltoall", mine, out)
        call(comm, "alltoall", both)
        assert out.tolist() == both.tolist() == rows[:, 2 * rank : 2 * rank + 2].ravel().tolist()

    together(trio, body)


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_listed_lengths(trio, call, dtype):
    def body(comm):
        rank = comm.rank
        mine, counts = np.full(3 * rank, rank, dtype), [rank] * 3
        out = np.zeros(3, dtype)
        call(comm, "alltoallv", mine, out, input_counts=counts, output_counts=np.arange(3))
        assert out.tolist() == [1, 2, 2]

        out, received = np.zeros(9, dtype), np.full(3, -1)
        room = {
            "output_counts": (3, 3, 3),
            "output_offsets": [6, 3, 0],
            "received_counts": received,
        }
        call(comm, "alltoallv", mine, out, input_counts=counts, input_offsets=[0] * 3, **room)
        assert (out.tolist(), received.tolist()) == ([2, 2, 0, 1, 0, 0, 0, 0, 0], [0, 1, 2])

    together(trio, body)


@pytest.mark.parametrize("dtype", [PARTICLE, "i2", "c8", "c16", "?", "S3", "M8[s]"], ids=str)
def test_lists_count_elements_of_any_size(pair, dtype):
    rows = np.arange(1, 7).astype(dtype).reshape(2, 3)

    def body(comm):
        out, received = np.zeros(4, dtype), np.zeros(2, np.int64)
        lists = {"input_counts": [1, 2], "output_counts": [2, 2], "received_counts": received}
        comm.alltoallv(rows[comm.rank], out, **lists)
        parts = rows[:, :1] if comm.rank == 0 else rows[:, 1:]
        assert received.tolist() == [comm.rank + 1] * 2
        assert (out.reshape(2, 2)[:, : comm.rank + 1] == parts).all()

    together(pair, body)


@pytest.mark.parametrize(
    ("ours", "theirs", "text"),
    [
        ("i2", "u2", "(?=.*0 has int16).*1 has uint16"),
        ("i2", "f2", "(?=.*0 has int16).*1 has float16"),
        ("?", "u1", "(?=.*0 has bool).*1 has uint8"),
        ("f4,f4", "c8", "rank 1 has complex64"),
        ("i4,f4", "f4,i4", "f0.*of 8 bytes"),
        (">f8", "f8", "rank 1 has float64"),
        ("M8[s]", "M8[ms]", "datetime64"),
    ],
)
def test_types_of_one_width_differ(pair, ours, theirs, text):
    def body(comm):
        values = np.zeros(2, theirs if comm.rank else ours)
        for call in (
            lambda: comm.broadcast(values),
            lambda: comm.alltoallv(values, input_counts=[1, 1], output_counts=[1, 1]),
        ):
            with pytest.raises(warpline.Error, match="disagree on the type") as failure:
                call()
            failure.match(text)
        with pytest.raises(warpline.Error, match="`buf` has elements of"):
            comm.alltoall(np.zeros(2, ours), np.zeros(2, theirs))

    together(pair, body)


def test_a_struct_is_one_type_however_it_is_viewed(trio):
    values = [np.ones(2, PARTICLE), np.zeros(2, PARTICLE), np.zeros(2, PARTICLE)]
    views = [values[0], values[1].view(np.recarray), memoryview(values[2])]
    together(trio, lambda comm: comm.broadcast(views[comm.rank]))
    assert (values[0] == values[1]).all() and (values[0] == values[2]).all()


def test_booleans_have_a_minimum_and_a_maximum(pair):
    def body(comm):
        flags, out = np.array([True, comm.rank == 0, False]), np.zeros((2, 3), bool)
        comm.allreduce(flags, out[0], op="min")
        comm.allreduce(flags, out[1], op="max")
        assert out.tolist() == [[True, False, False], [True, True, False]]
        with pytest.raises(warpline.Error, match="bool cannot be reduced by 'sum'"):
            comm.allreduce(flags)

    together(pair, body)


def test_the_root_may_broadcast_read_only_memory(pair):
    buffers = [b"hello", bytearray(5)]
    together(pair, lambda comm: comm.broadcast(buffers[comm.rank]))
    assert buffers[1] == b"hello"


@pytest.mark.parametrize(
    ("refused", "text"),
    [
        (lambda comm: comm.allreduce(np.ones(4)[::2]), "not contiguous"),
        (lambda comm: comm.allreduce(np.ones(2), op="mean"), "`op` is 'mean'.*'average'"),
        (lambda comm: comm.allreduce(np.ones(2, np.int16)), "int16 cannot be reduced"),
        (lambda comm: comm.allreduce(np.ones(2, ">f8")), ">f8 of 8 bytes cannot be reduced"),
        (lambda comm: comm.iallreduce(np.ones(2), np.ones(2, "i8")), "float64.*int64"),
        (lambda comm: comm.allreduce(np.ones(2), np.ones(3)), "has 2 elements"),
        (lambda comm: comm.allreduce(np.ones(2), timeout=-1), "`timeout`"),
        (lambda comm: comm.allreduce(np.ones(3)), "disagree"),
        (lambda comm: comm.allreduce(np.ones(2), factor=2), "disagree.*pre-multiplied sum"),
        (lambda comm: comm.allreduce(np.ones(2), op="max", factor=2), "only a sum"),
        (lambda comm: comm.allreduce(np.ones(2, "i2"), factor=2), "int16 cannot be reduced"),
        (lambda comm: comm.allreduce(np.ones(2, "i4"), factor=0.5), "no finite value of int32"),
        (lambda comm: comm.allreduce(np.ones(2, "u1"), factor=256), "no finite value of uint8"),
        (lambda comm: comm.allreduce(np.ones(2, "f2"), factor=1e5), "no finite value of float16"),
        (lambda comm: comm.allreduce(np.ones(2), factor=np.nan), "no finite value of float64"),
        (lambda comm: comm.allreduce(np.ones(2, "c8"), factor=1j), "must be real"),
        (lambda comm: comm.allreduce(np.ones(2, "c8"), factor=np.ones(1, "c8")), "one float32"),
        (lambda comm: comm.allreduce(np.ones(2), factor=np.ones(2)), "not of 2 float64"),
        (lambda comm: comm.allreduce(np.ones(2), max_sms=0), "`max_sms` is 0"),
        (lambda comm: comm.allgather(np.ones(3, np.int16)), "not one part for each"),
        (lambda comm: comm.broadcast(bytearray(1), root=2), "root is 2"),
        (
            lambda comm: comm.alltoallv(np.ones(2), input_counts=[1], output_counts=[1, 1]),
            "has 1 entries",
        ),
        (
            lambda comm: comm.alltoallv(np.ones(2), input_counts=np.ones(2), output_counts=[1, 1]),
            "int64",
        ),
        (lambda comm: comm.split(-1), "`color` is -1"),
        (lambda comm: warpline.Window(comm, np.ones(4)[::2]), "not contiguous"),
    ],
)
def test_a_refusal_fails_every_rank_and_keeps_them_in_step(pair, refused, text):
    def body(comm):
        with pytest.raises(warpline.Error, match=text if comm.rank == 0 else None):
            refused(comm) if comm.rank == 0 else comm.allreduce(np.ones(2))
        values = np.ones(2)
        comm.allreduce(values)
        assert values.tolist() == [2, 2]

    together(pair, body)


def test_a_bad_stream_does_not_leave_the_others_waiting(pair):
    request = pair[1].ibarrier()
    with pytest.raises(TypeError, match="`stream` must be"):
        pair[0].barrier(stream="default")
    with pytest.raises(warpline.PeerLostError, match="bad `stream`"):
        request.wait(60)


def test_the_ranks_stay_in_step_after_a_timeout(pair):
    with pytest.raises(warpline.TimeoutError, match="barrier.*rank 1"):
        pair[0].barrier(timeout=0.01)
    pair[1].ibarrier()
    values = [np.ones(1), np.ones(1)]
    together(pair, lambda comm: comm.allreduce(values[comm.rank]))
    assert values == [2, 2]


def test_a_split_orders_by_key_and_may_leave_a_rank_out(trio):
    def body(comm):
        part = comm.split(None if comm.rank == 1 else 5, key=-comm.rank)
        if part is None:
            return None
        with part:
            ranks = np.zeros(part.size, np.int64)
            part.allgather(np.array([comm.rank]), ranks)
            return part.rank, ranks.tolist()

    assert together(trio, body) == [(1, [2, 0]), None, (0, [2, 0])]
