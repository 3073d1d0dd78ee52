// The collectives, and the operators of their reductions.
#include "elements.hpp"
#include "group.hpp"

namespace warpline::nccl {
namespace {

/// What tells one kind of collective from another.
struct Shape {
  enum class Root { kNone, kHasInput, kHasOutput };
  enum class Parts { kOneOfEach, kManyInputs, kManyOutputs, kManyOfEach };

  wpl_collective_kind kind;
  bool reduces;
  Root root;
  Parts parts;
};

using enum Shape::Root;
using enum Shape::Parts;
constexpr Shape kBroadcast{WPL_COLLECTIVE_BROADCAST, false, kHasInput, kOneOfEach};
constexpr Shape kReduce{WPL_COLLECTIVE_REDUCE, true, kHasOutput, kOneOfEach};
constexpr Shape kAllReduce{WPL_COLLECTIVE_ALLREDUCE, true, kNone, kOneOfEach};
constexpr Shape kReduceScatter{WPL_COLLECTIVE_REDUCE_SCATTER, true, kNone, kManyInputs};
constexpr Shape kGather{WPL_COLLECTIVE_GATHER, false, kHasOutput, kManyOutputs};
constexpr Shape kAllGather{WPL_COLLECTIVE_ALLGATHER, false, kNone, kManyOutputs};
constexpr Shape kScatter{WPL_COLLECTIVE_SCATTER, false, kHasInput, kManyInputs};
constexpr Shape kAlltoAll{WPL_COLLECTIVE_ALLTOALL, false, kNone, kManyOfEach};

struct Arguments {
  const void* input;
  void* output;
  std::size_t count;  ///< It is that of one part.
  ncclDataType_t type;
  ncclRedOp_t op;
  int root;
  ncclComm_t comm;
  wpl_stream stream;
  const ncclCollConfig_t* config;
};

/// Warpline would find these too, but then fail the collective on every rank.
void check_root_and_buffers(const Shape& shape, const Arguments& given, const Comm& comm) {
  if (given.root < 0 || given.root >= comm.size()) [[unlikely]] {
    fail(ncclInvalidArgument, "the root is ", given.root, ", in a comm of ", comm.size(), " ranks");
  }
  const auto is_used = [&](Shape::Root only_at_root) {
    return given.count != 0 && (shape.root != only_at_root || given.root == comm.rank());
  };
  if (given.input == nullptr && is_used(kHasInput)) [[unlikely]] {
    fail(ncclInvalidArgument, "the send buffer is NULL");
  }
  if (given.output == nullptr && is_used(kHasOutput)) [[unlikely]] {
    fail(ncclInvalidArgument, "the receive buffer is NULL");
  }
}

/// What is only moved goes as bytes, since NCCL lets the ranks give it different types.
CollectiveCall describe(const Shape& shape, const Arguments& given, Comm& comm) {
  const Element element = element_of(given.type);
  CollectiveCall call{{}, {}, bytes_of(given.count, element), given.stream};
  wpl_collective& collective = call.description;
  collective.struct_bytes = sizeof collective;
  collective.kind = shape.kind;
  if (shape.reduces) {
    collective.type = element.type;
    collective.op = comm.reductions().find(given.op, given.type, call.factor);
  }
  const std::size_t one = shape.reduces ? given.count : call.part_bytes;
  const std::size_t many = one * static_cast<std::size_t>(comm.size());
  collective.root = given.root;
  collective.input = given.input;
  collective.input_count = shape.parts == kManyInputs || shape.parts == kManyOfEach ? many : one;
  collective.output = given.output;
  collective.output_count = shape.parts == kManyOutputs || shape.parts == kManyOfEach ? many : one;
  const std::uint32_t own_max_sms = given.config != nullptr ? read_max_sms(*given.config) : 0;
  collective.max_sms = own_max_sms != 0 ? own_max_sms : comm.max_sms();
  return call;
}

ncclResult_t call_collective(const char* name, const Shape& shape,
                             const Arguments& given) noexcept {
  return guarded_in_group(name, [&] {
    Handle& handle = Handle::of(given.comm);
    const Handle::Pin comm = handle.pin();
    comm->check_running();
    check_root_and_buffers(shape, given, *comm);
    CollectiveCall call = describe(shape, given, *comm);
    if (given.count != 0) [[likely]] {
      Group::is_open() ? Group::batch().add(handle, call) : launch(*comm, call);
    }
  });
}

}  // namespace
}  // namespace warpline::nccl

using namespace warpline::nccl;

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  return guarded(__func__, [&] {
    ncclRedOp_t& made = required(op, "the operator's pointer");
    made = Handle::of(comm).pin()->reductions().create(scalar, type, residence);
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return guarded(__func__, [&] { Handle::of(comm).pin()->reductions().destroy(op); });
}

ncclResult_t ncclBcast(void* data, std::size_t count, ncclDataType_t type, int root,
                       ncclComm_t comm, wpl_stream stream) {
  return call_collective(__func__, kBroadcast,
                         {data, data, count, type, {}, root, comm, stream, {}});
}

ncclResult_t ncclBroadcast(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, wpl_stream stream) {
  return call_collective(__func__, kBroadcast,
                         {input, output, count, type, {}, root, comm, stream, {}});
}

ncclResult_t ncclBroadcastConfig(const void* input, void* output, std::size_t count,
                                 ncclDataType_t type, int root, ncclComm_t comm, wpl_stream stream,
                                 const ncclCollConfig_t* config) {
  return call_collective(__func__, kBroadcast,
                         {input, output, count, type, {}, root, comm, stream, config});
}

ncclResult_t ncclReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, wpl_stream stream) {
  return call_collective(__func__, kReduce,
                         {input, output, count, type, op, root, comm, stream, {}});
}

ncclResult_t ncclReduceConfig(const void* input, void* output, std::size_t count,
                              ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm,
                              wpl_stream stream, const ncclCollConfig_t* config) {
  return call_collective(__func__, kReduce,
                         {input, output, count, type, op, root, comm, stream, config});
}

ncclResult_t ncclAllReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, wpl_stream stream) {
  return call_collective(__func__, kAllReduce,
                         {input, output, count, type, op, 0, comm, stream, {}});
}

ncclResult_t ncclAllReduceConfig(const void* input, void* output, std::size_t count,
                                 ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                 wpl_stream stream, const ncclCollConfig_t* config) {
  return call_collective(__func__, kAllReduce,
                         {input, output, count, type, op, 0, comm, stream, config});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                               wpl_stream stream) {
  return call_collective(__func__, kReduceScatter,
                         {input, output, count, type, op, 0, comm, stream, {}});
}

ncclResult_t ncclReduceScatterConfig(const void* input, void* output, std::size_t count,
                                     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                     wpl_stream stream, const ncclCollConfig_t* config) {
  return call_collective(__func__, kReduceScatter,
                         {input, output, count, type, op, 0, comm, stream, config});
}

ncclResult_t ncclGather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, wpl_stream stream) {
  return call_collective(__func__, kGather,
                         {input, output, count, type, {}, root, comm, stream, {}});
}

ncclResult_t ncclGatherConfig(const void* input, void* output, std::size_t count,
                              ncclDataType_t type, int root, ncclComm_t comm, wpl_stream stream,
                              const ncclCollConfig_t* config) {
  return call_collective(__func__, kGather,
                         {input, output, count, type, {}, root, comm, stream, config});
}

ncclResult_t ncclAllGather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, wpl_stream stream) {
  return call_collective(__func__, kAllGather,
                         {input, output, count, type, {}, 0, comm, stream, {}});
}

ncclResult_t ncclAllGatherConfig(const void* input, void* output, std::size_t count,
                                 ncclDataType_t type, ncclComm_t comm, wpl_stream stream,
                                 const ncclCollConfig_t* config) {
  return call_collective(__func__, kAllGather,
                         {input, output, count, type, {}, 0, comm, stream, config});
}

ncclResult_t ncclScatter(const void* input, void* output, std::size_t count, ncclDataType_t type,
                         int root, ncclComm_t comm, wpl_stream stream) {
  return call_collective(__func__, kScatter,
                         {input, output, count, type, {}, root, comm, stream, {}});
}

ncclResult_t ncclScatterConfig(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, int root, ncclComm_t comm, wpl_stream stream,
                               const ncclCollConfig_t* config) {
  return call_collective(__func__, kScatter,
                         {input, output, count, type, {}, root, comm, stream, config});
}

ncclResult_t ncclAlltoAll(const void* input, void* output, std::size_t count, ncclDataType_t type,
                          ncclComm_t comm, wpl_stream stream) {
  return call_collective(__func__, kAlltoAll,
                         {input, output, count, type, {}, 0, comm, stream, {}});
}

ncclResult_t ncclAlltoAllConfig(const void* input, void* output, std::size_t count,
                                ncclDataType_t type, ncclComm_t comm, wpl_stream stream,
                                const ncclCollConfig_t* config) {
  return call_collective(__func__, kAlltoAll,
                         {input, output, count, type, {}, 0, comm, stream, config});
}
