// The bodies of the hand-off calls, and a claim's answer. Decoding throws if a peer's bytes are malformed.
#pragma once

#include <tuple>

#include "core/memory.h"

namespace kvflow {

enum class LeaseKind : uint8_t { kOffer, kReservation };

// One of an offer's `count` readers.
struct ReaderId {
  uint32_t index = 0, count = 1;

  static ReaderId decode(Reader& in) {
    const auto reader = in.get<ReaderId>();
    if (reader.index >= reader.count) throw malformed("an impossible reader");
    return reader;
  }
  bool operator<(const ReaderId& other) const {
    return std::pair(count, index) < std::pair(other.count, other.index);
  }
};

// A range of heads, in 2^-32 parts of the model's, by a range of token positions.
struct Box {
  uint64_t head_begin, head_end, token_begin, token_end;

  uint64_t area() const { return (head_end - head_begin) * (token_end - token_begin); }
  Box operator&(const Box& other) const {
    const uint64_t head = std::max(head_begin, other.head_begin),
                   token = std::max(token_begin, other.token_begin);
    return {head, std::max(head, std::min(head_end, other.head_end)), token,
            std::max(token, std::min(token_end, other.token_end))};
  }
};

// What a reservation wants of one cache, or a sender brings. Caches and layers go by hashes of their names.
struct Manifest {
  uint64_t cache;
  uint32_t replica;  // 0 unless other ranks hold the same heads, else one more than the rank.
  Box box;
  std::vector<uint64_t> layers;
};

// Which tokens and layers of which cache a lease's blocks hold.
struct SelectionInfo {
  std::string cache;
  uint32_t token_begin = 0, token_end = 0;
  bool every_layer = true;
  std::vector<uint32_t> layers;  // Unless it is every layer: positions in the cache's list of layers.

  Buffer& encode(Buffer& out) const {
    return out.put_text(cache).put(token_begin).put(token_end).put(every_layer).put_array(layers);
  }
  static SelectionInfo decode(Reader& in) {
    SelectionInfo info{std::string(in.get_text()), in.get<uint32_t>(), in.get<uint32_t>(),
                       in.get<uint8_t>() != 0, in.get_array<uint32_t>()};
    if (info.token_begin > info.token_end || info.token_end > 1u << 31) throw malformed("impossible tokens");
    return info;
  }
};

struct ClaimRequest {
  std::string key;
  ReaderId reader;
  std::vector<Manifest> manifests;  // A sender has one for each cache, and a reader has none.

  LeaseKind kind() const { return manifests.empty() ? LeaseKind::kOffer : LeaseKind::kReservation; }

  std::string encode() const {
    Buffer out;
    out.put_text(key).put(reader).put(static_cast<uint32_t>(manifests.size()));
    for (const auto& [cache, replica, box, layers] : manifests)
      out.put(cache).put(replica).put(box).put_array(layers);
    return std::string(out.view());
  }
  static ClaimRequest decode(Reader& in) {
    ClaimRequest request{std::string(in.get_text()), ReaderId::decode(in), {}};
    for (auto count = in.get<uint32_t>(); count > 0; --count) {
      request.manifests.push_back(
          {in.get<uint64_t>(), in.get<uint32_t>(), in.get<Box>(), in.get_array<uint64_t>()});
    }
    return request;
  }
};

struct ClaimedSelection {
  std::string geometry;  // As the cache was registered. Only Python reads it.
  SelectionInfo info;
  // The rest is empty if the lease has ended.
  MemoryDescriptor descriptor;
  std::vector<uint32_t> blocks;
  std::string assigned;  // For each layer of a sender's manifest, whether this sender is to deliver it.
};

struct ClaimAnswer {
  // Empty while the lease is open. A reservation that has ended still says what it wanted, because a sender
  // that had nothing for it, or is a replica, may come late and must succeed.
  std::string outcome;
  std::vector<ClaimedSelection> selections;

  std::string encode() const {
    Buffer out;
    out.put_text(outcome).put(static_cast<uint32_t>(selections.size()));
    for (const auto& [geometry, info, descriptor, blocks, assigned] : selections) {
      info.encode(out.put_text(geometry));
      if (outcome.empty()) out.put_text(descriptor.encoded()).put_array(blocks).put_text(assigned);
    }
    return std::string(out.view());
  }
  static ClaimAnswer decode(std::string_view reply) {
    Reader in(reply);
    in.get<uint64_t>();  // The id that `Claim::grant` puts first.
    ClaimAnswer answer{std::string(in.get_text()), {}};
    for (auto count = in.get<uint32_t>(); count > 0; --count) {
      auto& [geometry, info, descriptor, blocks, assigned] = answer.selections.emplace_back();
      geometry = in.get_text();
      info = SelectionInfo::decode(in);
      if (!answer.outcome.empty()) continue;
      descriptor = MemoryDescriptor::parse(in.get_text());
      blocks = in.get_array<uint32_t>();
      assigned = in.get_text();
    }
    return answer;
  }
};

inline std::string encode_arrived(uint64_t claim) { return std::string(Buffer().put(claim).view()); }
inline uint64_t decode_arrived(Reader& in) { return in.get<uint64_t>(); }

enum class ReleaseReason : uint8_t { kDeclined, kFetchFailed, kDeliveryFailed };

inline std::string encode_waive(std::string_view key, ReaderId reader, ReleaseReason reason) {
  return std::string(Buffer().put_text(key).put(reader).put(reason).view());
}
inline std::tuple<std::string, ReaderId, ReleaseReason> decode_waive(Reader& in) {
  return {std::string(in.get_text()), ReaderId::decode(in), in.get<ReleaseReason>()};
}

inline std::string encode_renew(std::string_view key, double ttl) {
  return std::string(Buffer().put_text(key).put(ttl).view());
}
inline std::pair<std::string, double> decode_renew(Reader& in) {
  std::pair request{std::string(in.get_text()), in.get<double>()};
  if (!(request.second >= 0)) throw malformed("an impossible time to live");
  return request;
}

}  // namespace kvflow
