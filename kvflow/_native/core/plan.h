// Which bytes of a Memory a transfer touches, and in what order.
#pragma once

#include <memory>
#include <vector>

#include "core/memory.h"

namespace kvflow {

struct Dim {
  int64_t count = 1, stride = 0;
};

// One strided copy, made once for each unit. A unit is a block, or an equal part of one.
struct Piece {
  static constexpr int kMaxDims = 6;

  uint32_t tensor = 0;
  uint32_t rank = 0;
  int64_t offset = 0;
  int64_t run = 0;
  int64_t block_stride = 0;
  int64_t part_stride = 0;
  Dim dims[kMaxDims];  // Outermost first.
};

// The part of a plan that depends on layouts alone, so that Python builds it once.
class Pattern {
 public:
  Pattern(std::vector<Piece> pieces, uint32_t parts);

  const std::vector<Piece>& pieces() const { return pieces_; }
  // Units in one block.
  uint32_t parts() const { return parts_; }
  // Where each piece starts among one unit's bytes. A last entry gives their total.
  const std::vector<uint64_t>& starts() const { return starts_; }

  std::string_view encoded() const { return encoded_.view(); }

 private:
  std::vector<Piece> pieces_;
  uint32_t parts_;
  std::vector<uint64_t> starts_;
  Buffer encoded_;
};

// A peer sends the same few patterns again and again, and comparing one costs less than decoding it.
class RecentPatterns {
 public:
  std::shared_ptr<const Pattern> decode(Reader& in);

 private:
  std::shared_ptr<const Pattern> kept_[4];
  size_t next_ = 0;
};

// Which of a section's two loops is the outer one. A store's values lie unit by unit.
enum class Order : uint8_t { kByPiece, kByUnit };

// A pattern, applied to some units.
struct Section {
  std::shared_ptr<const Pattern> pattern;
  std::vector<uint32_t> units;
  Order order;
  uint32_t max_unit;
  uint64_t start;  // The plan's bytes before this section.

  uint64_t end() const { return start + pattern->starts().back() * units.size(); }
};

struct Span {
  uint64_t offset, nbytes;
};

// A stream of bytes: the sections, then spans of the first tensor. A copy is cheap, since a staged move makes
// one for each slice.
class Plan {
 public:
  void add(std::shared_ptr<const Pattern> pattern, std::vector<uint32_t> units,
           Order order = Order::kByPiece);
  // Adds `count` units from the `first`, counting through `blocks` in order.
  void add(std::shared_ptr<const Pattern> pattern, const std::vector<uint32_t>& blocks, uint64_t first,
           uint64_t count);
  void add(Span span);

  uint64_t nbytes() const { return contents().nbytes; }
  const std::vector<Section>& sections() const { return contents().sections; }

  // Throws unless every byte lies inside `memory`. Its cost grows with the pieces, not the units or spans.
  void check(const Memory& memory) const;

  // Whether it names only these blocks, which are sorted.
  bool within(const std::vector<uint32_t>& blocks) const;

  size_t encoded_nbytes() const;
  void encode(Buffer& out) const;
  static Plan decode(Reader& in, RecentPatterns& recent);

 private:
  friend class Cursor;

  struct Contents {
    std::vector<Section> sections;
    std::vector<Span> spans;
    std::vector<uint64_t> span_ends;
    Span furthest_span;
    uint64_t nbytes;
  };

  const Contents& contents() const { return contents_ ? *contents_ : kEmpty; }
  // Counts `nbytes` more, and gives contents that no other plan shares.
  Contents& grow(unsigned __int128 nbytes);

  static inline const Contents kEmpty{};
  std::shared_ptr<Contents> contents_;
};

}  // namespace kvflow
