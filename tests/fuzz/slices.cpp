// Whatever is done to an encrypted lane's bytes, a slice is whole only if all up to its end came as sent.
//
// An input lists the slices, and then what is done to their bytes on the way.
#include "backends/tcp/sealed_framing.h"
#include "core/runtime.h"
#include "seeds.h"

namespace kvflow::testing {
namespace {

constexpr uint64_t kNbytes = 1 << 16, kNbytesPerKey = 5000;

enum Flags : uint8_t { kWithheld = 1, kDiscarded = 2, kShortRuns = 4 };
struct Sent {
  uint16_t nbytes;
  uint8_t flags, unused = 0;
};

enum class Harm : uint16_t { kFlip, kCut, kRepeat, kMove };
struct Edit {
  Harm harm;
  uint16_t at, nbytes, to;
};

// Some bytes in one run, or in short runs that are out of order.
End end_of(Node& node, Sent slice) {
  const uint64_t nbytes = slice.nbytes + 1, run = slice.flags & kShortRuns ? 24 : nbytes;
  Plan plan;
  for (uint64_t done = 0; done < nbytes; done += run) {
    const uint64_t step = std::min(run, nbytes - done);
    plan.add(Span{kNbytes - done - step, step});
  }
  return {node.grant, plan};
}

std::string bytes_of(const End& end) {
  std::string bytes(end.nbytes(), 0);
  end.cursor(0).gather(bytes.data(), bytes.size());
  return bytes;
}

void apply(Edit edit, std::string& wire) {
  if (wire.empty()) return;
  const size_t at = edit.at % wire.size();
  const std::string part = wire.substr(at, edit.nbytes);
  if (edit.harm == Harm::kFlip) wire[at] ^= static_cast<char>(edit.to);
  if (edit.harm == Harm::kCut || edit.harm == Harm::kMove) wire.erase(at, edit.nbytes);
  if (edit.harm == Harm::kRepeat || edit.harm == Harm::kMove) wire.insert(edit.to % (wire.size() + 1), part);
}

struct Ends {
  explicit Ends(SocketPair pair = {}) : writing(std::move(pair.near)), reading(std::move(pair.far)) {
    const int little = 1;  // So that writes are often cut short.
    setsockopt(writing.fd(), SOL_SOCKET, SO_SNDBUF, &little, sizeof little);
  }
  Socket writing, reading;
};

Status carry(const std::vector<Sent>& slices, const std::vector<Edit>& edits, size_t piece_nbytes) {
  static Runtime& runtime = *new Runtime(1);
  static Node &source = *new Node(kNbytes), &destination = *new Node(kNbytes);
  [[maybe_unused]] static const bool filled = (source.fill(1), true);
  const TlsPair tls = TlsPair::connected();
  SealedFraming sender(runtime.workers, tls.near, kNbytesPerKey),
      receiver(runtime.workers, tls.far, kNbytesPerKey);

  Ends before, after;
  std::string sent;
  std::vector<size_t> slice_ends;
  for (const Sent slice : slices) {
    const End src = end_of(source, slice);
    Framing::Progress progress{0, src.nbytes()};
    for (bool whole = false; !whole;) {
      whole = sender.send(before.writing, progress, slice.flags & kWithheld ? nullptr : &src);
      char piece[4096];
      while (const size_t nbytes = before.reading.receive(piece, sizeof piece)) sent.append(piece, nbytes);
    }
    slice_ends.push_back(sent.size());
  }

  std::string wire = sent;
  for (const Edit edit : edits) apply(edit, wire);
  const size_t intact =
      std::mismatch(sent.begin(), sent.end(), wire.begin(), wire.end()).first - sent.begin();

  std::string_view rest = wire;
  for (size_t i = 0; i < slices.size(); ++i) {
    const End dst = end_of(destination, slices[i]);
    std::memset(destination.bytes.data(), 0, kNbytes);
    Framing::Progress progress{0, dst.nbytes()};
    const Status status = attempt([&] {
      while (!receiver.receive(after.reading, progress, slices[i].flags & kDiscarded ? nullptr : &dst)) {
        if (rest.empty()) throw Failure(Code::kDeadline, "the rest never comes");
        rest.remove_prefix(after.writing.send(rest.data(), std::min(rest.size(), piece_nbytes)));
      }
    });
    CHECK(status.ok() == (slice_ends[i] <= intact));
    if (!status.ok()) return status;
    CHECK(progress.withheld == bool(slices[i].flags & kWithheld));
    const bool lands = !(slices[i].flags & (kWithheld | kDiscarded));
    CHECK(bytes_of(dst) == (lands ? bytes_of(end_of(source, slices[i])) : std::string(dst.nbytes(), 0)));
  }
  return {};
}

template <class T>
std::vector<T> some(Reader& in) {
  std::vector<T> values(in.get<uint8_t>() % 8);
  for (T& value : values) value = in.get<T>();
  return values;
}

}  // namespace

Status play(std::string_view input) {
  Status outcome;
  const Status read = attempt([&] {
    Reader in(input);
    const size_t piece_nbytes = 13 + in.get<uint16_t>();
    const auto slices = some<Sent>(in);
    outcome = carry(slices, some<Edit>(in), piece_nbytes);
  });
  return read.ok() ? outcome : read;
}

Seeds seeds() {
  Buffer input;
  input.put(uint16_t{900}).put(uint8_t{4});
  for (const Sent slice : {Sent{20000, 0}, Sent{99, kWithheld}, Sent{99, kDiscarded}, Sent{9000, kShortRuns}})
    input.put(slice);
  return {{"unharmed", std::string(input.put(uint8_t{1}).put(Edit{Harm::kFlip, 0, 0, 0}).view())}};
}

}  // namespace kvflow::testing
