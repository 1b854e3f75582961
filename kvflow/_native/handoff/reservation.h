// A lease that ends when every head and token of every layer has arrived.
#pragma once

#include "handoff/lease.h"

namespace kvflow {

// Heads, as 2^-32 parts of the model's, by token positions.
struct Box {
  uint64_t head_begin, head_end, token_begin, token_end;

  uint64_t area() const { return (head_end - head_begin) * (token_end - token_begin); }
  Box operator&(const Box& other) const;
};

// What a reservation wants of one cache, or a sender brings. Caches and layers go by hashes of their names.
struct Cargo {
  uint64_t cache;
  uint32_t replica;  // 0 unless other ranks hold the same heads, else one more than the rank.
  Box box;
  std::vector<uint64_t> layers;

  static std::vector<Cargo> decode(Reader& in);
};

class Reservation : public Lease {
 public:
  Reservation(Runtime& runtime, Grants& grants, std::string key, const std::vector<Cargo>& wanted);

 private:
  struct Layer {
    uint64_t name = 0;
    uint64_t missing = 0;
    std::vector<std::pair<Box, uint32_t>> promised;  // With each sender's `replica`.
  };
  struct Group {
    uint64_t cache;
    Box box;
    std::vector<Layer> layers;  // In the order of their names.
  };
  struct Promise {
    Layer* layer;
    Box box;
    uint32_t replica;
  };

  std::vector<std::string> accept(Claim& claim, Reader& terms) override;
  void settled(Claim& claim) override;
  void review() override;

  static bool is_open(const Promise& promise);

  std::string key_;
  std::vector<Group> groups_;
  std::map<Claim*, std::vector<Promise>> promises_;
  size_t missing_layers_ = 0;
};

}  // namespace kvflow
