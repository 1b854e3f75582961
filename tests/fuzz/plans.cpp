// Whatever plan passes the check stays within its tensors, and every way to walk it gives the same bytes.
//
// An input is where to start, the memory's blocks and extents, and an encoded plan.
#include "backends/rdma/chain.h"
#include "host/wide_copy.h"
#include "seeds.h"

namespace kvflow::testing {
namespace {

using Wide = __int128;

constexpr uint64_t kWalkedNbytes = 600;
// Up to this size a tensor is really there. Larger ones are walked without being touched.
constexpr Wide kRealNbytes = 1 << 16;

struct Extent {
  int64_t low, high;
};

struct Byte {
  size_t tensor;
  Wide offset;
};

// What the plan means, by its definition and with no cursor.
Byte locate(const Plan& plan, const std::vector<Span>& spans, uint64_t at) {
  for (const Section& section : plan.sections()) {
    const auto& pattern = section.pattern;
    std::vector<uint32_t> units = section.units;
    if (section.order == Order::kByUnit) {
      const uint64_t unit_nbytes = pattern->starts().back();
      const uint64_t skipped = std::min<uint64_t>(at / unit_nbytes, units.size() - 1);
      at -= skipped * unit_nbytes;
      units = {units[skipped]};
    }
    for (const Piece& piece : pattern->pieces()) {
      Wide nbytes = Wide{piece.run} * units.size();
      for (uint32_t i = 0; i < piece.rank; ++i) nbytes *= piece.dims[i].count;
      if (at >= nbytes) {
        at -= nbytes;
        continue;
      }
      Wide offset = Wide{piece.offset} + at % piece.run;
      at /= piece.run;
      for (uint32_t i = piece.rank; i-- > 0; at /= piece.dims[i].count)
        offset += Wide{at % piece.dims[i].count} * piece.dims[i].stride;
      const uint32_t block = units.at(at) / pattern->parts(), part = units[at] % pattern->parts();
      return {piece.tensor, offset + Wide{block} * piece.block_stride + Wide{part} * piece.part_stride};
    }
  }
  auto span = spans.begin();
  for (; at >= span->nbytes; ++span) at -= span->nbytes;
  return {0, Wide{span->offset} + at};
}

// A plan keeps its spans to itself, but they end its encoding.
std::vector<Span> spans_of(const Plan& plan, std::string_view encoded) {
  Plan sections;
  for (const Section& section : plan.sections()) sections.add(section.pattern, section.units);
  return Reader(encoded.substr(sections.encoded_nbytes() - sizeof(uint32_t))).get_array<Span>();
}

void check_reads(const Plan& plan, const Memory& memory, uint64_t start, const std::vector<char*>& expected) {
  static Chain chain;
  const Keys keys{{{0, UINT64_MAX}}, {0}};
  KeyedCursor from{Cursor(plan, memory.bases, start), &keys, 0}, to = from;
  uint64_t left = expected.size();
  size_t read = 0, written = 0;
  const auto follows = [&](size_t& at, uint64_t address, uint64_t nbytes) {
    while (nbytes-- > 0) CHECK(reinterpret_cast<uint64_t>(expected.at(at++)) == address++);
  };
  while (left > 0) {
    chain.build(&from, &to, left, {7, 3, 100});
    for (const verbs::SendWr* request = chain.first(); request; request = request->next) {
      for (int i = 0; i < request->num_sge; ++i)
        follows(written, request->sg_list[i].addr, request->sg_list[i].length);
      follows(read, request->remote_addr, written - read);
    }
  }
  CHECK(written == expected.size());
}

void walk(const Plan& plan, const std::vector<Span>& spans, const Memory& memory, uint64_t start, bool real) {
  std::vector<char*> expected;
  for (uint64_t at = start; at < std::min(start + kWalkedNbytes, plan.nbytes()); ++at) {
    const auto [index, offset] = locate(plan, spans, at);
    const Tensor& tensor = memory.tensors.at(index);
    CHECK(tensor.low <= offset && offset < tensor.high);
    expected.push_back(reinterpret_cast<char*>(tensor.address + offset));
  }
  Cursor cursor(plan, memory.bases, start);
  for (size_t at = 0; at < expected.size();) {
    const size_t limit = std::min(expected.size() - at, 1 + at % 97);
    const Run run = at % 2 ? cursor.next(limit) : cursor.next_in_tensor(limit);
    CHECK(run.nbytes > 0 && run.nbytes <= limit);
    for (size_t i = 0; i < run.nbytes; ++i) CHECK(run.at + i == expected[at++]);
  }
  check_reads(plan, memory, start, expected);
  if (!real) return;
  for (size_t i = 0; i < expected.size(); ++i) *expected[i] = static_cast<char>(i);
  std::vector<char> gathered(expected.size()), copied(expected.size());
  Cursor(plan, memory.bases, start).gather(gathered.data(), gathered.size());
  const Plan flat = first(copied.size());
  const Bases bases{copied.data()};
  Cursor src(plan, memory.bases, start), dst(flat, bases, 0);
  copy_runs(dst, src, copied.size(), plan.nbytes());
  for (char* byte : expected) *byte = 0;
  Cursor(plan, memory.bases, start).scatter(copied.data(), copied.size());
  for (size_t i = 0; i < expected.size(); ++i)
    CHECK(gathered[i] == *expected[i] && copied[i] == *expected[i]);
}

std::string encoded(const Plan& plan) {
  Buffer out;
  plan.encode(out);
  CHECK(out.size() == plan.encoded_nbytes());
  return std::string(out.view());
}

std::string seed(uint64_t blocks, const std::vector<Extent>& extents, const Plan& plan) {
  return std::string(Buffer().put(uint64_t{77}).put(blocks).put_array(extents).put_raw(encoded(plan)).view());
}

}  // namespace

Status play(std::string_view input) {
  return attempt([&] {
    Reader in(input);
    const auto start = in.get<uint64_t>(), blocks = in.get<uint64_t>();
    std::vector<Tensor> tensors;
    std::vector<std::vector<char>> bytes;
    for (const auto [low, high] : in.get_array<Extent>()) {
      // As a registration's: the tensor holds its own address, and lies in the address space.
      constexpr int64_t kFar = int64_t{1} << 46;
      if (low > 0 || high < 0 || low < -kFar || high > kFar) throw Failure(Code::kInvalid, "not a tensor");
      uint64_t address = 2 * kFar;
      if (high - low <= kRealNbytes) address = uint64_t(bytes.emplace_back(high - low).data()) - low;
      tensors.push_back({address, low, high, {}});
    }
    const Memory memory(1, blocks, tensors);

    RecentPatterns recent;
    const Plan plan = Plan::decode(in, recent);
    const std::string wire = encoded(plan);
    RecentPatterns none;
    for (RecentPatterns* known : {&none, &recent}) {
      Reader again(wire);
      CHECK(encoded(Plan::decode(again, *known)) == wire && again.rest().empty());
    }
    plan.check(memory);
    if (plan.nbytes() == 0) return;
    const auto spans = spans_of(plan, wire);
    for (const uint64_t at : {uint64_t{0}, start % plan.nbytes(), plan.nbytes() - 1})
      walk(plan, spans, memory, at, bytes.size() == tensors.size());
  });
}

Seeds seeds() {
  const auto pattern = [](std::vector<Piece> pieces, uint32_t parts) {
    return std::make_shared<Pattern>(std::move(pieces), parts);
  };
  Plan blocks, heads, backwards, spans, vast;
  blocks.add(pattern({{0, 0, 0, 64, 64, 0, {}}, {1, 0, 0, 64, 64, 0, {}}}, 1), {3, 0, 1});
  blocks.add(blocks.sections()[0].pattern, {2, 1}, Order::kByUnit);
  const auto strided = pattern({{0, 2, 8, 4, 256, 64, {{2, 32}, {3, 8}}}}, 4);
  heads.add(strided, {0, 5, 15});
  heads.add(strided, {2});
  heads.add(strided, {7, 1}, Order::kByUnit);
  heads.add(Span{100, 20});
  backwards.add(pattern({{0, 1, 0, 2, -16, 0, {{4, -2}}}}, 1), {0, 3});
  spans.add(Span{0, 10});
  spans.add(Span{10, 990});
  vast.add(
      pattern({{0, 6, 0, 1, 1 << 30, 0, {{9, 1 << 26}, {9, 1 << 22}, {9, 0}, {2, 64}, {2, 8}, {3, 1}}}}, 1),
      {1000, 7});
  return {{"blocks", seed(4, {{0, 256}, {0, 256}}, blocks)},
          {"heads", seed(4, {{0, 1024}}, heads)},
          {"backwards", seed(4, {{-54, 2}}, backwards)},
          {"spans", seed(0, {{0, 1000}}, spans)},
          {"vast", seed(1024, {{0, int64_t{1} << 40}}, vast)}};
}

}  // namespace kvflow::testing
