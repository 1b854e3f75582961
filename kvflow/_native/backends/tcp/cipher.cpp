#include "backends/tcp/cipher.h"

namespace kvflow {
namespace {

constexpr std::string_view kLabel =
    "EXPERIMENTAL kvflow lane";  // RFC 5705 keeps this prefix for private use.

}  // namespace

Cipher::Cipher(std::shared_ptr<Tls> tls, Way way, uint64_t nbytes_per_key)
    : tls_(std::move(tls)), sealing_(way == Way::kOut), nbytes_per_key_(nbytes_per_key) {}

void Cipher::next_key(const openssl::Use& ssl) {
  struct {
    char key[16];
    decltype(nonce_mask_) nonce_mask;
  } exported;
  const uint8_t from_dialer = tls_->dialing() == sealing_;
  tls_->export_key(kLabel, Buffer().put(from_dialer).put(keys_++).view(), &exported, sizeof exported);
  context_.reset(ssl->EVP_CIPHER_CTX_new());
  if (!context_) throw std::bad_alloc();
  ssl.check(ssl->EVP_CipherInit_ex(context_.get(), ssl->EVP_aes_128_gcm(), nullptr, exported.key, nullptr,
                                   sealing_),
            "setting a lane's key");
  nonce_mask_ = exported.nonce_mask;
  slices_ = nbytes_ = 0;
}

void Cipher::begin(uint8_t header) {
  const openssl::Use ssl;
  if (!context_ || nbytes_ >= nbytes_per_key_) next_key(ssl);
  auto nonce = nonce_mask_;
  for (size_t i = 0; i < sizeof slices_; ++i) nonce[i] ^= static_cast<char>(slices_ >> 8 * i);
  ++slices_;
  nbytes_ += sizeof(Tag);
  int taken;
  ssl.check(ssl->EVP_CipherInit_ex(context_.get(), nullptr, nullptr, nullptr, nonce.data(), sealing_) &&
                ssl->EVP_CipherUpdate(context_.get(), nullptr, &taken, &header, sizeof header),
            "starting a slice");
}

void Cipher::update(char* bytes, size_t nbytes) {
  const openssl::Use ssl;
  int taken;
  ssl.check(ssl->EVP_CipherUpdate(context_.get(), bytes, &taken, bytes, nbytes), "running AES-GCM");
  nbytes_ += nbytes;
}

Cipher::Tag Cipher::tag() {
  const openssl::Use ssl;
  Tag tag;
  int none;
  ssl.check(ssl->EVP_CipherFinal_ex(context_.get(), tag.data(), &none) > 0 &&
                ssl->EVP_CIPHER_CTX_ctrl(context_.get(), openssl::kGetTag, tag.size(), tag.data()) > 0,
            "ending a slice");
  return tag;
}

void Cipher::check(Tag tag) {
  const openssl::Use ssl;
  int none;
  ssl.check(ssl->EVP_CIPHER_CTX_ctrl(context_.get(), openssl::kSetTag, tag.size(), tag.data()) > 0 &&
                ssl->EVP_CipherFinal_ex(context_.get(), tag.data(), &none) > 0,
            Tls::kChanged);
}

}  // namespace kvflow
