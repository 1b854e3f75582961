// A cursor, the wide copy and a slice's rows agree with plain loops, from any offset.
#include <random>

#include "device/rows.h"
#include "host/wide_copy.h"
#include "rig.h"

namespace kvflow::testing {
namespace {

std::mt19937 random(2);

int64_t up_to(int64_t most) { return 1 + random() % most; }

void list_bytes(const Piece& piece, uint32_t dim, int64_t at, std::vector<int64_t>& offsets) {
  const bool innermost = dim == piece.rank;
  const Dim step = innermost ? Dim{piece.run, 1} : piece.dims[dim];
  for (int64_t i = 0; i < step.count; ++i) {
    innermost ? offsets.push_back(at + i) : list_bytes(piece, dim + 1, at + i * step.stride, offsets);
  }
}

void add_section(Plan& plan, std::vector<int64_t>& offsets) {
  std::vector<Piece> pieces(up_to(3));
  const auto parts = static_cast<uint32_t>(up_to(3));
  for (Piece& piece : pieces) {
    piece = {0, static_cast<uint32_t>(random() % 4), 20000 + up_to(99), up_to(200), 200, up_to(50), {}};
    for (Dim& dim : piece.dims)
      dim = {up_to(&dim + 1 == piece.dims + piece.rank ? 9 : 3), random() % 2 ? piece.run : up_to(800) - 400};
  }
  std::vector<uint32_t> units(up_to(5));
  for (uint32_t& unit : units) unit = random() % (4 * parts);
  const Order order = random() % 2 ? Order::kByPiece : Order::kByUnit;
  for (size_t i = 0; i < pieces.size() * units.size(); ++i) {
    const Piece& piece = pieces[order == Order::kByPiece ? i / units.size() : i % pieces.size()];
    const uint32_t unit = units[order == Order::kByPiece ? i % units.size() : i / pieces.size()];
    list_bytes(piece, 0, piece.offset + unit / parts * piece.block_stride + unit % parts * piece.part_stride,
               offsets);
  }
  plan.add(std::make_shared<Pattern>(pieces, parts), units, order);
}

struct Unmoved : Move {
  void moved(const Status&) override {}
};

// The rows pair the same bytes as the two lists of offsets do.
void check_rows(char* base) {
  Unmoved move;
  std::vector<int64_t> offsets[2];
  const auto memory = std::make_shared<Memory>(1, 4, std::vector<Tensor>{{uint64_t(base), 0, 40000, {}}});
  for (const int side : {0, 1}) {
    End& end = side ? move.src : move.dst;
    end.descriptor.memory = memory;
    if (side && random() % 4 == 0) {
      end.plan = move.dst.plan, offsets[1] = offsets[0];
    } else if (random() % 3 == 0) {
      end.plan.add(Span{0, 30000});
      list_bytes({0, 0, 0, 30000, 0, 0, {}}, 0, 0, offsets[side]);
    } else {
      add_section(end.plan, offsets[side]), add_section(end.plan, offsets[side]);
    }
  }
  const size_t total = std::min(offsets[0].size(), offsets[1].size()), max_height = up_to(20);
  const size_t start = random() % total, nbytes = up_to(total - start);
  size_t at = start;
  for_each_rows({&move, start, nbytes}, 150, max_height, [&](const Rows& rows) {
    CHECK(rows.height <= (rows.width > 150 ? 1 : max_height) &&
          at + rows.width * rows.height <= start + nbytes);
    for (size_t i = 0; i < rows.width * rows.height; ++i, ++at) {
      CHECK(rows.dst + i / rows.width * rows.dst_pitch + i % rows.width == base + offsets[0][at]);
      CHECK(rows.src + i / rows.width * rows.src_pitch + i % rows.width == base + offsets[1][at]);
    }
  });
  CHECK(at == start + nbytes);
}

// Checked section by section, this plan would take 10**11 steps.
void check_a_large_plan() {
  constexpr uint32_t kCount = 320'000;
  const auto pattern = std::make_shared<Pattern>(std::vector(kCount, Piece{0, 0, 0, 1, 1, 0, {}}), 1);
  Plan plan;
  for (uint32_t i = 0; i < kCount; ++i) plan.add(pattern, {i == kCount / 2 ? 9u : 0u});
  const auto fits = [&](uint64_t blocks, int64_t nbytes) {
    return attempt([&] { plan.check(Memory(1, blocks, {{4096, 0, nbytes, {}}})); }).ok();
  };
  CHECK(fits(10, 10) && !fits(9, 10) && !fits(10, 9));
  for (const Span span : {Span{0, 1}, Span{5, 15}, Span{6, 1}}) plan.add(span);
  CHECK(fits(10, 20) && !fits(10, 19));

  Plan copy = plan;
  CHECK(&copy.sections() == &plan.sections());
  copy.add(Span{0, 21});
  CHECK(copy.nbytes() == plan.nbytes() + 21 && fits(10, 20));
}

}  // namespace

void test_cursor() {
  check_a_large_plan();
  std::vector<char> source(40000);
  for (char& byte : source) byte = static_cast<char>(random());
  for (int round = 0; round < 500; ++round) {
    check_rows(source.data());
    Plan built;
    std::vector<int64_t> offsets;
    for (int sections = up_to(3); sections > 0; --sections) add_section(built, offsets);
    for (int spans = random() % 3; spans > 0; --spans) {
      const Piece span{0, 0, up_to(100), up_to(100), 0, 0, {}};
      built.add(Span{static_cast<uint64_t>(span.offset), static_cast<uint64_t>(span.run)});
      list_bytes(span, 0, span.offset, offsets);
    }
    Buffer wire;
    built.encode(wire);
    CHECK(wire.size() == built.encoded_nbytes());
    Reader reader(wire.view());
    RecentPatterns recent;
    const Plan plan = Plan::decode(reader, recent);
    CHECK(plan.nbytes() == offsets.size());

    const size_t start = random() % offsets.size(), nbytes = up_to(offsets.size() - start);
    std::vector<char> copied(nbytes);
    const Plan flat = first(nbytes);
    const Bases from{source.data()}, to{copied.data()};
    Cursor src(plan, from, start), dst(flat, to, 0);
    copy_runs(dst, src, nbytes, round % 2 ? nbytes : uint64_t{1} << 30);
    for (size_t i = 0; i < nbytes; ++i) CHECK(copied[i] == source[offsets[start + i]]);
  }
}

}  // namespace kvflow::testing
