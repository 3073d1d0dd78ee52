#include "coll/call.hpp"

#include "core/request.hpp"

namespace wpl::coll {
namespace {

const Instructions kInstructions = best_instructions();

/// How many parts a buffer has.
enum class Extent : std::uint8_t { kNone, kOne, kAll, kListed };

struct Shape {
  Extent input;
  Extent output;
  bool input_is_roots = false;
  bool output_is_roots = false;
};

constexpr std::array<Shape, WPL_COLLECTIVE_ALLTOALLV + 1> kShapes{{
    {},
    {Extent::kNone, Extent::kNone},
    {Extent::kOne, Extent::kOne, true, false},
    {Extent::kOne, Extent::kOne, false, true},
    {Extent::kOne, Extent::kOne},
    {Extent::kAll, Extent::kOne},
    {Extent::kOne, Extent::kAll, false, true},
    {Extent::kOne, Extent::kAll},
    {Extent::kAll, Extent::kOne, true, false},
    {Extent::kAll, Extent::kAll},
    {Extent::kListed, Extent::kListed},
}};

constexpr std::array kReductionNames{
    "sum", "product", "minimum", "maximum", "average", "pre-multiplied sum", "wrapped average"};

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(fmt::format_string<Args...> text, Args... args) {
  throw Error(WPL_ERR_INVALID, text, std::move(args)...);
}

void check_enumerations(const wpl_collective& given) {
  if (given.kind - 1 >= WPL_COLLECTIVE_ALLTOALLV) {
    refuse("there is no kind of collective {}", given.kind);
  }
  check_enum(given.type, WPL_TYPE_COMPLEX128, "type");
  check_enum(given.op, kReductionNames.size() - 1, "reduction");
  check_enum(given.memory, WPL_MEMORY_HOST, "memory kind");
}

void check_use_of_members(const wpl_collective& given, const Call& call, int size) {
  const Signature& signature = call.signature;
  const Shape& shape = kShapes[given.kind];
  const auto stray = [](const char* name) { refuse("`{}` is set, and has no use here", name); };
  if (given.root != 0 && !shape.input_is_roots && !shape.output_is_roots) {
    stray("root");
  }
  if (given.root < 0 || given.root >= size) {
    refuse("the root is {}, in a comm of size {}", given.root, size);
  }
  if (given.op == WPL_REDUCTION_WRAPPED_AVERAGE && given.type > WPL_TYPE_UINT64) {
    refuse("only integers have a wrapped average, and {} is none", call.element.describe());
  }
  if (signature.reduces() && given.type == WPL_TYPE_BYTE) {
    refuse(
        "{} cannot be reduced; the types are integers of 8, 32 and 64 bits, float8_e4m3fn, "
        "float8_e5m2, float16, bfloat16, float32, float64, complex64 and complex128",
        call.element.describe());
  }
  if (given.type != WPL_TYPE_BYTE && call.element.bytes() != call.arithmetic->type_bytes()) {
    refuse("`element_bytes` is {}, but `type` has {}; for other elements use WPL_TYPE_BYTE",
           given.element_bytes, call.arithmetic->type_bytes());
  }
  if (!signature.reduces() && given.op != 0) {
    stray("op");
  }
  if (is_complex(given.type) && given.op >= WPL_REDUCTION_PRODUCT &&
      given.op <= WPL_REDUCTION_MAX) {
    refuse("{} has no {}; it has a sum, an average and a pre-multiplied sum",
           call.element.describe(), kReductionNames[given.op]);
  }
  if (given.kind != WPL_COLLECTIVE_ALLTOALLV &&
      (given.input_counts != nullptr || given.input_offsets != nullptr ||
       given.output_counts != nullptr || given.output_offsets != nullptr ||
       given.received_counts != nullptr)) {
    refuse("only an all-to-all-v takes lists of counts and offsets");
  }
  if (given.kind == WPL_COLLECTIVE_BARRIER && (given.input_count | given.output_count) != 0) {
    refuse("a barrier has no input or output");
  }
  if (given.reserved != 0) {
    stray("reserved");
  }
  check_flags(given.flags, WPL_IN_PLACE);
  if (given.flags == WPL_IN_PLACE && (given.input != nullptr || given.input_count != 0)) {
    stray("input");
  }
}

[[gnu::noinline]] Range locate_slowly(const char* name, const void* data, std::uint64_t bytes,
                                      Access access, wpl_memory promise, Locator& locator) {
  try {
    Buffer found = locator.locate(data, bytes, access, promise);
    const Range range{found.data, bytes, found.plain() ? Allocation{} : found.pieces[0].allocation};
    locator.recycle(found);
    return range;
  } catch (const Error& error) {
    throw Error(error.status(), "`{}`: {}", name, error.what());
  }
}

bool overlap(const Range& a, const Range& b) noexcept {
  const auto first = reinterpret_cast<std::uintptr_t>(a.data);
  const auto second = reinterpret_cast<std::uintptr_t>(b.data);
  return std::max(first, second) < std::min(first + a.bytes, second + b.bytes);
}

/// Works out a call's buffers, and the length of its parts.
class Buffers {
 public:
  Buffers(const wpl_collective& given, int rank, int size, Locator& locator, Call& call)
      : given_(given),
        shape_(kShapes[given.kind]),
        rank_(static_cast<std::uint64_t>(rank)),
        size_(static_cast<std::uint64_t>(size)),
        has_input_(!shape_.input_is_roots || rank == given.root),
        has_output_(!shape_.output_is_roots || rank == given.root),
        locator_(locator),
        call_(call) {}

  void find() {
    if (!has_input_ || !has_output_) {
      (has_input_ ? call_.output : call_.input) = {};
    }
    if (has_input_ && given_.flags == WPL_IN_PLACE) {
      find_in_place();
    } else {
      find_both();
    }
    const bool is_on_gpu = call_.input.is_on_gpu() || call_.output.is_on_gpu();
    call_.signature.flags |= is_on_gpu ? Signature::kOnGpu : 0;
    if (is_on_gpu && call_.signature.reduces() && has_output_ &&
        call_.input.allocation.device != call_.output.allocation.device) {
      refuse("a reduction's input and output must both be in host memory, or on one GPU");
    }
  }

 private:
  void locate(Range& range, const char* name, const void* data, std::uint64_t count,
              Access access) const {
    std::uint64_t bytes = 0;
    if (count >> Signature::kCountBits != 0 ||
        __builtin_mul_overflow(count, call_.element.bytes(), &bytes)) {
      refuse("`{}` has {} elements, which is more than any buffer holds", name, count);
    }
    if (locator_.is_plain(data, bytes, access, given_.memory)) [[likely]] {
      range.data = static_cast<std::byte*>(const_cast<void*>(data));
      range.bytes = bytes;
      range.allocation.device = kHost;
    } else {
      range = locate_slowly(name, data, bytes, access, given_.memory, locator_);
    }
  }

  [[nodiscard]] std::uint64_t part_of(const char* name, std::uint64_t count, Extent parts) const {
    if (parts != Extent::kAll) {
      return parts == Extent::kOne ? count : 0;
    }
    if (count % size_ != 0) {
      refuse("`{}` has {} elements, which is not one part for each of {} ranks", name, count,
             size_);
    }
    return count / size_;
  }

  /// Returns the offset of the shorter buffer in the longer, for a call in place.
  [[nodiscard]] std::uint64_t own_offset() const noexcept {
    return shape_.input != shape_.output ? rank_ * call_.part_bytes() : 0;
  }

  void find_in_place() {
    // Away from the root, this is all that a reduce or a gather has, and is only read.
    const Extent parts = has_output_ ? std::max(shape_.input, shape_.output) : shape_.input;
    call_.signature.count = part_of("output", given_.output_count, parts);
    locate(call_.input, "output", given_.output, given_.output_count,
           has_output_ ? Access::kWrite : Access::kRead);
    if (!has_output_) {
      return;
    }
    call_.output = call_.input;
    call_.signature.flags = Signature::kInPlace;
    if (shape_.input != shape_.output) {
      Range& shorter = shape_.input < shape_.output ? call_.input : call_.output;
      shorter.data += own_offset();
      shorter.bytes = call_.part_bytes();
    }
  }

  void find_both() {
    if (has_input_) {
      call_.signature.count = part_of("input", given_.input_count, shape_.input);
      locate(call_.input, "input", given_.input, given_.input_count, Access::kRead);
    }
    if (has_output_) {
      const std::uint64_t count = part_of("output", given_.output_count, shape_.output);
      if (has_input_ && count != call_.signature.count) {
        refuse("a part of `input` has {} elements, and a part of `output` has {}",
               call_.signature.count, count);
      }
      call_.signature.count = count;
      locate(call_.output, "output", given_.output, given_.output_count, Access::kWrite);
    }
    if (overlap(call_.input, call_.output)) {
      const auto in = reinterpret_cast<std::uintptr_t>(call_.input.data);
      const auto out = reinterpret_cast<std::uintptr_t>(call_.output.data);
      if ((shape_.input < shape_.output ? in - out : out - in) != own_offset()) {
        refuse("`input` and `output` overlap, but not as they do in place");
      }
      call_.signature.flags = Signature::kInPlace;
    }
  }

  const wpl_collective& given_;
  const Shape& shape_;
  const std::uint64_t rank_;
  const std::uint64_t size_;
  const bool has_input_;
  const bool has_output_;
  Locator& locator_;
  Call& call_;
};

[[gnu::noinline]] void check_lists(const wpl_collective& given, std::size_t size, Locator& locator,
                                   Call& call) {
  const std::array pointers{given.input_counts, given.input_offsets, given.output_counts,
                            given.output_offsets};
  if (call.is_in_place() && given.input_offsets != nullptr &&
      given.input_offsets != given.output_offsets) {
    refuse("in place, the offsets are `output_offsets` on both sides");
  }
  const auto locate = [&](const char* name, const std::uint64_t* list, Access access) {
    return locate_slowly(name, list, size * sizeof *list, access, WPL_MEMORY_AUTO, locator);
  };
  auto lists = std::make_shared<Lists>();
  lists->values.resize(Lists::kLists * size);
  bool are_all_here = true;
  for (std::size_t which = 0; which < Lists::kLists; ++which) {
    const bool are_offsets = which == Lists::kInputOffsets || which == Lists::kOutputOffsets;
    if (are_offsets && pointers[which] == nullptr) {
      continue;
    }
    const Range& list = lists->given[which] =
        locate(Lists::name(which), pointers[which], Access::kRead);
    if (list.is_on_gpu()) {
      are_all_here = false;
    } else {
      std::memcpy(&lists->values[which * size], list.data, list.bytes);
    }
  }
  if (given.received_counts != nullptr) {
    lists->received = locate("received_counts", given.received_counts, Access::kWrite);
  }
  call.lists = lists;
  if (are_all_here) {
    complete_lists(call, lists->values);
  }
}

[[gnu::noinline]] void check_factor(const wpl_collective& given, Locator& locator, Call& call) {
  if (!call.signature.premultiplies()) {
    refuse("`factor` is set, and only a pre-multiplied sum has one");
  }
  if (given.factor == nullptr) {
    refuse("`factor` is NULL, and a pre-multiplied sum needs one");
  }
  const Range factor = locate_slowly("factor", given.factor, call.arithmetic->element_bytes,
                                     Access::kRead, WPL_MEMORY_AUTO, locator);
  call.factor = {};
  if (!factor.is_on_gpu()) {
    std::memcpy(&call.factor.bits, factor.data, factor.bytes);
    return;
  }
  if (call.input.bytes != 0 && factor.allocation.device != call.input.allocation.device) {
    refuse("`factor` must be in host memory, or on the GPU that has the input");
  }
  if (overlap(factor, call.output)) {
    refuse("`factor` lies in the output, which would overwrite it while it is in use");
  }
  call.factor.address = reinterpret_cast<const char*>(factor.data);
}

template <class Names>
const char* name_in(const Names& names, std::size_t index) {
  return index < names.size() ? names[index] : "unknown";
}

}  // namespace

const char* Lists::name(std::size_t which) noexcept {
  return std::array{"input_counts", "input_offsets", "output_counts", "output_offsets"}[which];
}

void check_call(const wpl_collective& given, int rank, int size, Locator& locator, Call& call) {
  check_enumerations(given);
  call.arithmetic = &Arithmetic::of(given.type, given.op, kInstructions);
  call.element.assign(given, call.arithmetic->type_bytes());
  call.signature = {0,
                    0,
                    static_cast<std::uint8_t>(given.kind),
                    static_cast<std::uint8_t>(given.type),
                    static_cast<std::uint8_t>(given.op),
                    0,
                    given.root};
  check_use_of_members(given, call, size);
  Buffers(given, rank, size, locator, call).find();
  if (call.element.digest() != 0) {  // Storing half of the count's word would stall its next load.
    call.signature.type_digest = call.element.digest();
  }
  if (given.op == WPL_REDUCTION_PREMULTIPLIED_SUM || given.factor != nullptr) [[unlikely]] {
    check_factor(given, locator, call);
  }
  call.max_sms = static_cast<std::uint32_t>(std::min<std::uint64_t>(given.max_sms, UINT32_MAX));
  call.lists.reset();
  if (given.kind == WPL_COLLECTIVE_ALLTOALLV) {
    check_lists(given, static_cast<std::size_t>(size), locator, call);
  }
}

void complete_lists(const Call& call, std::span<std::uint64_t> values) {
  const std::size_t size = values.size() / Lists::kLists;
  const auto list = [&](std::size_t which) { return values.subspan(which * size, size); };
  for (const bool is_input : {false, true}) {
    const std::size_t which = is_input ? Lists::kInputCounts : Lists::kOutputCounts;
    const std::uint64_t room = (is_input ? call.input : call.output).bytes / call.element.bytes();
    std::uint64_t next = 0;
    for (std::size_t rank = 0; rank < size; ++rank) {
      const std::uint64_t count = list(which)[rank];
      std::uint64_t& offset = list(which + 1)[rank];
      if (is_input && call.is_in_place()) {
        offset = list(Lists::kOutputOffsets)[rank];
        if (count > list(Lists::kOutputCounts)[rank]) {
          refuse(
              "in place, the part for rank {} cannot have {} elements where there is room for {}",
              rank, count, list(Lists::kOutputCounts)[rank]);
        }
      } else if (call.lists->given[which + 1].data == nullptr) {
        offset = next;
      }
      if (count != 0 && (offset > room || count > room - offset)) {
        refuse("`{}` has {} elements at offset {} for rank {}, and the buffer has {}",
               Lists::name(which), count, offset, rank, room);
      }
      next = offset + count;
    }
  }
}

Error disagreement(const Call& call, int rank, const Signature& theirs, int other) {
  const Signature& ours = call.signature;
  const auto differ = [&](const char* what, const auto& mine, const auto& yours) {
    return Error(WPL_ERR_INVALID,
                 "the ranks disagree on the {}: rank {} has {}, and rank {} has {}", what, rank,
                 mine, other, yours);
  };
  const auto name_of = [](const Signature& each) {
    return each.root == Signature::kSplit ? "split"
                                          : name_operation(Verb::kCollective, 0, each.kind);
  };
  if (name_of(ours) != name_of(theirs)) {
    return differ("collective", name_of(ours), name_of(theirs));
  }
  if (ours.type != theirs.type || ours.type_digest != theirs.type_digest) {
    return differ("type", call.element.describe(),
                  ElementType::describe_remote(theirs.type, theirs.type_digest));
  }
  if (ours.reduction != theirs.reduction) {
    return differ("reduction", name_in(kReductionNames, ours.reduction),
                  name_in(kReductionNames, theirs.reduction));
  }
  return ours.root != theirs.root ? differ("root", ours.root, theirs.root)
                                  : differ("count of a part", ours.count, theirs.count);
}

}  // namespace wpl::coll
