#include "core/plan.h"

#include <optional>

namespace kvflow {
namespace {

using Wide = __int128;

// With every field below this, no product or sum of them overflows a Wide.
constexpr int64_t kMaxNbytes = int64_t{1} << 56;

// The flags that begin an encoded section.
constexpr uint8_t kNewPattern = 1, kByUnit = 2;

Failure invalid(std::string text) { return Failure(Code::kInvalid, std::move(text)); }

Failure too_large() { return invalid("the transfer is larger than any memory"); }

Wide end_of(Span span) { return Wide{span.offset} + span.nbytes; }

uint64_t unit_nbytes(const Piece& piece) {
  if (piece.rank > Piece::kMaxDims || piece.run < 1) throw invalid("a strided copy is malformed");
  Wide nbytes = piece.run;
  for (uint32_t i = 0; i < piece.rank; ++i) {
    if (piece.dims[i].count < 1) throw invalid("a strided copy is malformed");
    nbytes *= piece.dims[i].count;
    if (nbytes > kMaxNbytes) throw too_large();
  }
  return static_cast<uint64_t>(nbytes);
}

void check_piece(const Piece& piece, int64_t blocks, int64_t parts, const Memory& memory) {
  if (piece.tensor >= memory.tensors.size()) throw invalid("the request names a tensor that is not there");
  Wide low = piece.offset, high = low + piece.run;
  const auto extend = [&](Dim dim) { (dim.stride < 0 ? low : high) += Wide{dim.count - 1} * dim.stride; };
  extend({blocks, piece.block_stride});
  extend({parts, piece.part_stride});
  std::for_each(piece.dims, piece.dims + piece.rank, extend);
  const Tensor& tensor = memory.tensors[piece.tensor];
  if (low < tensor.low || high > tensor.high) throw invalid("the request reaches outside a tensor");
}

std::shared_ptr<const Pattern> decode_pattern(Reader& in) {
  const auto parts = in.get<uint32_t>();
  std::vector<Piece> pieces;
  for (auto count = in.get<uint32_t>(); count > 0; --count) {
    Piece& piece = pieces.emplace_back();
    piece.tensor = in.get<uint32_t>();
    piece.rank = in.get<uint32_t>();
    if (piece.rank > Piece::kMaxDims) throw malformed("a copy with too many dimensions");
    for (int64_t* field : {&piece.offset, &piece.run, &piece.block_stride, &piece.part_stride}) {
      *field = in.get<int64_t>();
    }
    for (uint32_t i = 0; i < piece.rank; ++i) piece.dims[i] = in.get<Dim>();
  }
  return std::make_shared<Pattern>(std::move(pieces), parts);
}

}  // namespace

Pattern::Pattern(std::vector<Piece> pieces, uint32_t parts)
    : pieces_(std::move(pieces)), parts_(parts), starts_{0} {
  if (parts_ == 0) throw invalid("a strided copy is malformed");
  encoded_.put(parts_).put(static_cast<uint32_t>(pieces_.size()));
  for (const Piece& piece : pieces_) {
    starts_.push_back(starts_.back() + unit_nbytes(piece));
    if (starts_.back() > kMaxNbytes) throw too_large();
    encoded_.put(piece.tensor).put(piece.rank).put(piece.offset).put(piece.run);
    encoded_.put(piece.block_stride).put(piece.part_stride);
    for (uint32_t i = 0; i < piece.rank; ++i) encoded_.put(piece.dims[i]);
  }
}

std::shared_ptr<const Pattern> RecentPatterns::decode(Reader& in) {
  constexpr size_t kMaxKeptNbytes = 16 << 10;
  for (const auto& pattern : kept_) {
    if (pattern && in.skip_if(pattern->encoded())) return pattern;
  }
  auto pattern = decode_pattern(in);
  if (pattern->encoded().size() <= kMaxKeptNbytes) kept_[next_++ % std::size(kept_)] = pattern;
  return pattern;
}

Plan::Contents& Plan::grow(unsigned __int128 nbytes) {
  if (nbytes + contents().nbytes > kMaxNbytes) throw too_large();
  if (contents_.use_count() != 1) contents_ = std::make_shared<Contents>(contents());
  contents_->nbytes += static_cast<uint64_t>(nbytes);
  return *contents_;
}

void Plan::add(std::shared_ptr<const Pattern> pattern, std::vector<uint32_t> units, Order order) {
  if (pattern->pieces().empty() || units.empty()) return;
  auto& sections = grow(Wide{pattern->starts().back()} * units.size()).sections;
  const uint32_t max_unit = *std::max_element(units.begin(), units.end());
  const uint64_t start = sections.empty() ? 0 : sections.back().end();
  sections.push_back({std::move(pattern), std::move(units), order, max_unit, start});
}

void Plan::add(std::shared_ptr<const Pattern> pattern, const std::vector<uint32_t>& blocks, uint64_t first,
               uint64_t count) {
  const uint64_t parts = pattern->parts();
  if (Wide{first} + count > Wide{parts} * blocks.size()) throw invalid("the tokens lie beyond the blocks");
  std::vector<uint32_t> units(count);
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t unit = blocks[(first + i) / parts] * parts + (first + i) % parts;
    if (unit > UINT32_MAX) throw invalid("a cache that is resharded holds fewer than 2**32 tokens");
    units[i] = static_cast<uint32_t>(unit);
  }
  add(std::move(pattern), std::move(units));
}

void Plan::add(Span span) {
  if (span.nbytes == 0) return;
  Contents& own = grow(span.nbytes);
  own.span_ends.push_back((own.span_ends.empty() ? 0 : own.span_ends.back()) + span.nbytes);
  own.spans.push_back(span);
  if (end_of(span) > end_of(own.furthest_span)) own.furthest_span = span;
}

void Plan::check(const Memory& memory) const {
  // Neighbouring sections send their common pattern once, so it is checked once too, for their highest block.
  // Otherwise a small frame could cost its sections times its pieces.
  const auto& sections = contents().sections;
  uint64_t last = 0;
  for (size_t i = 0; i < sections.size(); ++i) {
    const auto& pattern = sections[i].pattern;
    last = std::max<uint64_t>(last, sections[i].max_unit / pattern->parts());
    if (i + 1 < sections.size() && sections[i + 1].pattern == pattern) continue;
    if (last >= memory.blocks) {
      throw invalid("block " + std::to_string(last) + " is out of range: the cache has " +
                    std::to_string(memory.blocks) + " blocks");
    }
    for (const Piece& piece : pattern->pieces()) check_piece(piece, last + 1, pattern->parts(), memory);
    last = 0;
  }
  const Span furthest = contents().furthest_span;
  if (furthest.nbytes > 0 && (memory.tensors.empty() || end_of(furthest) > memory.tensors[0].high)) {
    throw invalid(std::to_string(furthest.nbytes) + " bytes at offset " + std::to_string(furthest.offset) +
                  " are out of range");
  }
}

bool Plan::within(const std::vector<uint32_t>& blocks) const {
  std::optional<uint32_t> found;  // A block's units mostly come together.
  for (const Section& section : sections()) {
    for (const uint32_t unit : section.units) {
      const uint32_t block = unit / section.pattern->parts();
      if (block != found && !std::binary_search(blocks.begin(), blocks.end(), block)) return false;
      found = block;
    }
  }
  return contents().spans.empty();
}

size_t Plan::encoded_nbytes() const {
  size_t total = 2 * sizeof(uint32_t) + contents().spans.size() * sizeof(Span);
  const Pattern* last = nullptr;
  for (const Section& section : sections()) {
    const Pattern* const pattern = section.pattern.get();
    if (std::exchange(last, pattern) != pattern) total += pattern->encoded().size();
    total += 1 + (1 + section.units.size()) * sizeof(uint32_t);
  }
  return total;
}

void Plan::encode(Buffer& out) const {
  out.put(static_cast<uint32_t>(sections().size()));
  const Pattern* last = nullptr;
  for (const Section& section : sections()) {
    const Pattern* const pattern = section.pattern.get();
    const bool is_new = std::exchange(last, pattern) != pattern;
    out.put<uint8_t>((is_new ? kNewPattern : 0) | (section.order == Order::kByUnit ? kByUnit : 0));
    out.put_raw(is_new ? pattern->encoded() : "").put_array(section.units);
  }
  out.put_array(contents().spans);
}

Plan Plan::decode(Reader& in, RecentPatterns& recent) {
  Plan plan;
  std::shared_ptr<const Pattern> pattern;
  for (auto count = in.get<uint32_t>(); count > 0; --count) {
    const auto flags = in.get<uint8_t>();
    if (flags & kNewPattern || !pattern) pattern = recent.decode(in);
    plan.add(pattern, in.get_array<uint32_t>(), flags & kByUnit ? Order::kByUnit : Order::kByPiece);
  }
  for (const Span& span : in.get_array<Span>()) plan.add(span);
  return plan;
}

}  // namespace kvflow
