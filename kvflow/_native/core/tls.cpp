#include "core/tls.h"

namespace kvflow {
namespace {

using openssl::kRecordNbytes;

// A record's worth at a time, since OpenSSL's buffers keep the largest size that they have had.
template <class Take>
void for_each_piece(std::string_view bytes, Take take) {
  for (size_t at = 0; at < bytes.size(); at += kRecordNbytes) take(bytes.substr(at, kRecordNbytes));
}

}  // namespace

void* Tls::context(const openssl::Use& ssl) {
  static void* const shared = [&] {
    void* const made = ssl->SSL_CTX_new(ssl->TLS_method());
    ssl.check(made && ssl->SSL_CTX_ctrl(made, openssl::kSetMinVersion, openssl::kTls13, nullptr) &&
                  ssl->SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") &&
                  ssl->SSL_CTX_set_num_tickets(made, 0),
              "setting up TLS 1.3", Code::kInvalid);
    // P-384, which some hosts put first, takes ten times as long. Where X25519 is not to be had, as in FIPS
    // mode, this fails and the host's list stands.
    char groups[] = "X25519:P-256:P-384";
    if (!ssl->SSL_CTX_ctrl(made, openssl::kSetGroups, 0, groups)) ssl->ERR_clear_error();
    // The key exchange is what gives forward secrecy, whatever the host's openssl.cnf says.
    ssl->SSL_CTX_clear_options(made, openssl::kAllowNoKeyExchange);
    ssl->SSL_CTX_ctrl(made, openssl::kSetMode, openssl::kReleaseBuffers, nullptr);
    ssl->SSL_CTX_set_psk_client_callback(
        made, [](void* connection, const char*, char* identity, unsigned, char* key, unsigned capacity) {
          std::strcpy(identity, "kvflow");
          return copy_key(connection, key, capacity);
        });
    ssl->SSL_CTX_set_psk_server_callback(made,
                                         [](void* connection, const char*, char* key, unsigned capacity) {
                                           return copy_key(connection, key, capacity);
                                         });
    return made;
  }();
  return shared;
}

unsigned Tls::copy_key(void* connection, char* into, unsigned capacity) {
  unsigned nbytes = 0;
  attempt([&] {
    nbytes = static_cast<Tls*>(openssl::Use()->SSL_get_ex_data(connection, 0))->key_.copy(into, capacity);
  });
  return nbytes;
}

Tls::Tls(std::string key, bool dialing, uint64_t records_per_key)
    : key_(std::move(key)), dialing_(dialing), records_per_key_(records_per_key) {
  const openssl::Use ssl;
  connection_.reset(ssl->SSL_new(context(ssl)));
  if (!connection_) throw std::bad_alloc();
  incoming_ = ssl->BIO_new(ssl->BIO_s_mem());
  outgoing_ = ssl->BIO_new(ssl->BIO_s_mem());
  ssl->SSL_set_bio(connection_.get(), incoming_, outgoing_);
  if (!incoming_ || !outgoing_ || !ssl->SSL_set_ex_data(connection_.get(), 0, this)) throw std::bad_alloc();
  (dialing ? ssl->SSL_set_connect_state : ssl->SSL_set_accept_state)(connection_.get());
  // No authority is trusted, so a certificate cannot take the key's place.
  if (dialing) ssl->SSL_set_verify(connection_.get(), openssl::kVerifyPeer, nullptr);
}

bool Tls::shake_hands(std::string_view flight, Buffer& reply) {
  const std::lock_guard lock(mutex_);
  const openssl::Use ssl;
  ssl->ERR_clear_error();
  put_incoming(ssl, flight);
  const int result = ssl->SSL_do_handshake(connection_.get());
  const bool over = result == 1;
  // A handshake on the pre-shared key counts as a resumed session.
  ssl.check(over ? ssl->SSL_session_reused(connection_.get())
                 : ssl->SSL_get_error(connection_.get(), result) == openssl::kWantRead,
            "the TLS handshake failed", Code::kProtocol);
  take_outgoing(ssl, reply);
  return over;
}

void Tls::seal(std::string_view plain, Buffer& sealed) {
  const std::lock_guard lock(mutex_);
  const openssl::Use ssl;
  for_each_piece(plain, [&](std::string_view piece) {
    if (++records_ % records_per_key_ == 0) {
      ssl.check(ssl->SSL_key_update(connection_.get(), openssl::kUpdateOwnKey), "changing the key");
    }
    const int result = ssl->SSL_write(connection_.get(), piece.data(), piece.size());
    take_outgoing(ssl, sealed);
    ssl.check(result > 0, "encrypting");
  });
}

void Tls::open(std::string_view sealed, Buffer& plain) {
  const std::lock_guard lock(mutex_);
  const openssl::Use ssl;
  ssl->ERR_clear_error();
  for_each_piece(sealed, [&](std::string_view piece) {
    put_incoming(ssl, piece);
    char record[kRecordNbytes];
    int result;
    while ((result = ssl->SSL_read(connection_.get(), record, sizeof record)) > 0)
      plain.put_raw({record, size_t(result)});
    ssl.check(ssl->SSL_get_error(connection_.get(), result) == openssl::kWantRead, kChanged);
  });
}

void Tls::export_key(std::string_view label, std::string_view context, void* into, size_t nbytes) {
  const std::lock_guard lock(mutex_);
  const openssl::Use ssl;
  ssl.check(ssl->SSL_export_keying_material(connection_.get(), into, nbytes, label.data(), label.size(),
                                            context.data(), context.size(), 1) == 1,
            "exporting a key");
}

void Tls::put_incoming(const openssl::Use& ssl, std::string_view bytes) {
  if (!bytes.empty() && ssl->BIO_write(incoming_, bytes.data(), bytes.size()) <= 0) throw std::bad_alloc();
}

void Tls::take_outgoing(const openssl::Use& ssl, Buffer& into) {
  if (const long nbytes = ssl->BIO_ctrl(outgoing_, openssl::kPending, 0, nullptr))
    ssl->BIO_read(outgoing_, into.extend(nbytes), nbytes);
}

}  // namespace kvflow
