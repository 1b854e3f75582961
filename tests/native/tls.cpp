// TLS under a link's frames, and the keys and nonces of its lanes.
#include <set>

#include "backends/tcp/cipher.h"
#include "core/tls_stream.h"
#include "rig.h"

namespace kvflow::testing {
namespace {

// Takes as many bytes as it has `room` for, and gives back those in `arriving`.
struct Carrier : Stream {
  const char* transport() const override { return "test"; }
  void open(std::function<void()>) override {}
  bool arm(bool, bool) override { return false; }
  bool hung_up() override { return false; }
  size_t undelivered() const override { return unacknowledged; }

  size_t read(char* into, size_t capacity) override {
    const size_t nbytes = arriving.copy(into, capacity);
    arriving.erase(0, nbytes);
    return nbytes;
  }
  size_t write(std::string_view bytes) override {
    bytes = bytes.substr(0, room);
    room -= bytes.size();
    sent += bytes;
    return bytes.size();
  }

  std::string arriving, sent;
  size_t room = SIZE_MAX, unacknowledged = 0;
};

struct Streams {
  TlsPair tls = TlsPair::connected();
  Carrier *out = new Carrier, *in = new Carrier;
  TlsStream writer{std::unique_ptr<Stream>(out), tls.near}, reader{std::unique_ptr<Stream>(in), tls.far};
};

// An aborted push may end only if the peer can read its END.
void a_record_is_delivered_whole_or_not_at_all() {
  Streams streams;
  for (int i = 0; i < 1000; ++i) CHECK(streams.writer.write("ten bytes.") == 10);
  const size_t record = streams.out->sent.size() / 1000;
  for (const auto& [sealed, plain] :
       {std::pair<size_t, size_t>{0, 0}, {1, 10}, {record, 10}, {record + 1, 20}}) {
    streams.out->unacknowledged = sealed;
    CHECK(streams.writer.undelivered() == plain);
  }
  streams.out->room = streams.out->unacknowledged = 5;
  CHECK(streams.writer.write("ten bytes.") == 0 && streams.writer.undelivered() == 0);
}

void bytes_survive_short_writes_and_reads() {
  Streams streams;
  std::string plain(300000, 0), heard;
  for (size_t i = 0; i < plain.size(); ++i) plain[i] = static_cast<char>(i * i / 7);
  for (std::string_view rest = plain; !rest.empty();) {
    streams.out->room = 7001;
    rest.remove_prefix(streams.writer.write(rest));
  }
  streams.in->arriving = streams.out->sent;
  char piece[1000];
  // The carrier says nothing of what has been opened and not yet read, so the stream must.
  while (!streams.in->arriving.empty() || streams.reader.arm(true, false))
    heard.append(piece, streams.reader.read(piece, sizeof piece));
  CHECK(heard == plain);
}

void what_came_before_a_changed_record_is_read_first() {
  Streams streams;
  for (const char* text : {"good", "bad", "later"}) streams.writer.write(text);
  streams.in->arriving = streams.out->sent;
  streams.in->arriving[streams.out->sent.size() / 2] ^= 1;
  char heard[100];
  CHECK(std::string(heard, streams.reader.read(heard, sizeof heard)) == "good");
  for (int again = 0; again < 2; ++again) {
    CHECK(streams.reader.arm(true, false));
    CHECK(attempt([&] { streams.reader.read(heard, sizeof heard); }).code == Code::kPeerLost);
  }
}

void the_other_end_follows_a_change_of_key() {
  const TlsPair tls = TlsPair::connected(3);
  size_t first_nbytes = 0;
  for (int record = 1; record < 10; ++record) {
    Buffer sealed, plain;
    tls.near->seal("text", sealed);
    tls.far->open(sealed.view(), plain);
    if (record == 1) first_nbytes = sealed.size();
    CHECK(plain.view() == "text" && (sealed.size() > first_nbytes) == (record % 3 == 0));
  }
}

void another_key_fails_the_handshake() {
  Tls dialer("a key", true), listener("another", false);
  Buffer hello, reply;
  dialer.shake_hands({}, hello);
  CHECK(attempt([&] { listener.shake_hands(hello.view(), reply); }).code == Code::kProtocol);
}

// Follows docs/protocol.md, and not the code under test.
std::string as_documented(Tls& tls, uint8_t from_dialer, uint64_t key, uint64_t slice, std::string bytes) {
  char exported[28], *nonce = exported + 16, header = 1, tag[16];
  tls.export_key("EXPERIMENTAL kvflow lane", Buffer().put(from_dialer).put(key).view(), exported, 28);
  for (int i = 0; i < 8; ++i) nonce[i] ^= reinterpret_cast<char*>(&slice)[i];
  const openssl::Use ssl;
  void* const gcm = ssl->EVP_CIPHER_CTX_new();
  int taken;
  CHECK(ssl->EVP_CipherInit_ex(gcm, ssl->EVP_aes_128_gcm(), nullptr, exported, nonce, 1) &&
        ssl->EVP_CipherUpdate(gcm, nullptr, &taken, &header, 1) &&
        ssl->EVP_CipherUpdate(gcm, bytes.data(), &taken, bytes.data(), bytes.size()) &&
        ssl->EVP_CipherFinal_ex(gcm, tag, &taken) &&
        ssl->EVP_CIPHER_CTX_ctrl(gcm, openssl::kGetTag, 16, tag));
  ssl->EVP_CIPHER_CTX_free(gcm);
  return bytes.append(tag, sizeof tag);
}

void slices_are_sealed_as_documented_and_never_alike() {
  constexpr uint64_t kSlicesPerKey = 300;
  const std::string plain(48, 'x');
  std::set<std::string> seen;
  for (const TlsPair& tls : {TlsPair::connected(), TlsPair::connected()}) {
    for (const auto& end : {tls.near, tls.far}) {
      Cipher cipher(end, Cipher::Way::kOut, kSlicesPerKey * (plain.size() + 16));
      for (uint64_t slice = 0; slice < 3 * kSlicesPerKey; ++slice) {
        std::string sealed = plain;
        cipher.begin(1);
        cipher.update(sealed.data(), sealed.size());
        CHECK(seen.insert(sealed).second);
        sealed.append(cipher.tag().data(), 16);
        CHECK(sealed ==
              as_documented(*tls.far, end == tls.near, slice / kSlicesPerKey, slice % kSlicesPerKey, plain));
      }
    }
  }
}

}  // namespace

void test_tls() {
  if (!kHasOpenSsl) return;
  a_record_is_delivered_whole_or_not_at_all();
  bytes_survive_short_writes_and_reads();
  what_came_before_a_changed_record_is_read_first();
  the_other_end_follows_a_change_of_key();
  another_key_fails_the_handshake();
  slices_are_sealed_as_documented_and_never_alike();
}

}  // namespace kvflow::testing
