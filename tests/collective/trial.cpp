#include "collective/trial.hpp"

#include <cstring>

namespace suite {
namespace {

constexpr std::byte kUntouched{0xa5};

bool is_any_of(wpl_collective_kind kind, std::initializer_list<wpl_collective_kind> kinds) {
  return std::find(kinds.begin(), kinds.end(), kind) != kinds.end();
}

void write_to(Kind kind, std::span<std::byte> to, const void* from) {
  if (!to.empty()) {
    memory(kind).write(
        to, [&](std::span<std::byte> image) { std::memcpy(image.data(), from, image.size()); });
  }
}

void expect_bytes(Kind kind, std::span<std::byte> found, std::span<const std::byte> wanted,
                  const char* what, Where where) {
  if (found.empty()) {
    return;
  }
  memory(kind).read(found, [&](std::span<std::byte> image) {
    if (std::memcmp(image.data(), wanted.data(), image.size()) != 0) {
      const auto [got, right] = std::mismatch(image.begin(), image.end(), wanted.begin());
      where.fail(fmt::format("byte {} of the {} is {:#x}, not {:#x}", got - image.begin(), what,
                             std::to_integer<int>(*got), std::to_integer<int>(*right)));
    }
  });
}

}  // namespace

Trial::Trial(const Case& what, int rank, int size) : case_(what) {
  collective_.struct_bytes = sizeof collective_;
  collective_.kind = what.kind;
  collective_.type = what.type;
  collective_.flags = what.in_place ? WPL_IN_PLACE : 0;
  if (is_any_of(what.kind,
                {WPL_COLLECTIVE_REDUCE, WPL_COLLECTIVE_ALLREDUCE, WPL_COLLECTIVE_REDUCE_SCATTER})) {
    collective_.op = what.reduction;
  }
  if (collective_.op == WPL_REDUCTION_PREMULTIPLIED_SUM) {
    const wpl_type real = real_type_of(what.type);
    std::array<std::byte, 8> factor{};
    encode(real, factor_of(real, rank), factor.data());
    write_to(what.factor_memory,
             factor_.emplace(width_of(real), what.factor_memory, what.misalignment), factor.data());
    collective_.factor = factor_->data();
  }
  if (is_any_of(what.kind, {WPL_COLLECTIVE_BROADCAST, WPL_COLLECTIVE_REDUCE, WPL_COLLECTIVE_GATHER,
                            WPL_COLLECTIVE_SCATTER})) {
    collective_.root = what.root % size;
  }
  what.kind == WPL_COLLECTIVE_ALLTOALLV ? describe_lists(what, rank, size)
                                        : describe_parts(what, rank, size);

  // The output has room on both sides, where nothing must be written.
  constexpr std::size_t kMargin = 64;
  const std::size_t width = width_of(what.type);
  collective_.output_count = blank_.size() / width;
  for (std::vector<std::byte>* bytes : {&blank_, &wanted_}) {
    bytes->insert(bytes->begin(), kMargin, kUntouched);
    bytes->insert(bytes->end(), kMargin, kUntouched);
  }
  collective_.output =
      output_.emplace(blank_.size(), what.memory, what.misalignment).data() + kMargin;
  if (!what.in_place) {
    collective_.input = input_.emplace(given_.size(), what.memory, what.misalignment * 2).data();
    collective_.input_count = given_.size() / width;
  }
  reset();
}

void Trial::expect_part(std::uint64_t at, const std::vector<std::byte>& part) {
  std::copy(part.begin(), part.end(), wanted_.data() + at * width_of(case_.type));
}

void Trial::describe_parts(const Case& what, int rank, int size) {
  const wpl_collective_kind kind = what.kind;
  const int root = collective_.root;
  const bool has_input =
      rank == root || !is_any_of(kind, {WPL_COLLECTIVE_BROADCAST, WPL_COLLECTIVE_SCATTER});
  const bool has_output =
      rank == root || !is_any_of(kind, {WPL_COLLECTIVE_REDUCE, WPL_COLLECTIVE_GATHER});
  const std::uint64_t n = what.count;
  const std::uint64_t ins = !has_input ? 0
                            : is_any_of(kind, {WPL_COLLECTIVE_REDUCE_SCATTER,
                                               WPL_COLLECTIVE_SCATTER, WPL_COLLECTIVE_ALLTOALL})
                                ? size
                                : 1;
  const std::uint64_t outs =
      !has_output ? 0
      : is_any_of(kind, {WPL_COLLECTIVE_GATHER, WPL_COLLECTIVE_ALLGATHER, WPL_COLLECTIVE_ALLTOALL})
          ? size
          : 1;
  const auto from = [&](int source, std::uint64_t part, std::uint64_t parts = 1) {
    return contributions(what.type, what.reduction, source, part * n, parts * n);
  };
  given_ = from(rank, 0, ins);
  wanted_.assign((what.in_place ? std::max(ins, outs) : outs) * n * width_of(what.type),
                 kUntouched);
  if (what.in_place) {
    expect_part(ins != 0 && ins < outs ? rank * n : 0, given_);
  }
  blank_ = wanted_;
  const std::uint64_t own = ins > 1 || kind == WPL_COLLECTIVE_SCATTER ? rank : 0;
  for (std::uint64_t part = 0; part < outs; ++part) {
    const bool is_roots = is_any_of(kind, {WPL_COLLECTIVE_BROADCAST, WPL_COLLECTIVE_SCATTER});
    expect_part(what.in_place && ins > outs ? rank * n : part * n,
                is_any_of(kind, {WPL_COLLECTIVE_REDUCE, WPL_COLLECTIVE_ALLREDUCE,
                                 WPL_COLLECTIVE_REDUCE_SCATTER})
                    ? reduced(what.type, what.reduction, size, own * n, n)
                    : from(is_roots ? root : static_cast<int>(part), own));
  }
}

// The output has a slot for each rank, in reverse order, and the input's parts follow each other.
void Trial::describe_lists(const Case& what, int rank, int size) {
  const auto count = [&](int from, int to) { return what.count * ((from * 3 + to) % 4) / 3; };
  const auto part = [&](int from, int to) {
    return contributions(what.type, what.reduction, from, to, count(from, to));
  };
  std::vector<std::uint64_t> lists(4 * size, 77);
  wanted_.assign(size * what.count * width_of(what.type), kUntouched);
  for (int other = 0; other < size; ++other) {
    lists[other] = count(rank, other);
    lists[size + other] = what.count;
    lists[2 * size + other] = (size - 1 - other) * what.count;
    const std::vector<std::byte> ours = part(rank, other);
    given_.insert(given_.end(), ours.begin(), ours.end());
    if (what.in_place) {
      expect_part(lists[2 * size + other], ours);
    }
  }
  blank_ = wanted_;
  for (int other = 0; other < size; ++other) {
    expect_part(lists[2 * size + other], part(other, rank));
    wanted_counts_.push_back(count(other, rank));
  }
  write_to(what.list_memory, lists_.emplace(lists.size() * 8, what.list_memory), lists.data());
  auto* const first = reinterpret_cast<std::uint64_t*>(lists_->data());
  collective_.input_counts = first;
  collective_.output_counts = first + size;
  collective_.output_offsets = first + std::ptrdiff_t{2} * size;
  collective_.received_counts = first + std::ptrdiff_t{3} * size;
}

void Trial::reset() {
  write_to(case_.memory, *output_, blank_.data());
  if (input_) {
    write_to(case_.memory, *input_, given_.data());
  }
}

void Trial::check(Where where) const {
  expect_bytes(case_.memory, *output_, wanted_, "output and its margins", where);
  if (input_) {
    expect_bytes(case_.memory, *input_, given_, "input", where);
  }
  expect_bytes(
      case_.list_memory,
      std::as_writable_bytes(std::span(collective_.received_counts, wanted_counts_.size())),
      std::as_bytes(std::span(wanted_counts_)), "received counts", where);
}

std::string try_out(Rank& self, const Case& what, Where where) {
  const Step step(self, what.name());
  const Trial trial(what, self.rank(), self.size());
  const Completion ended = self.comm().start(trial.collective()).wait();
  trial.check(where);
  return ended.path;
}

}  // namespace suite
