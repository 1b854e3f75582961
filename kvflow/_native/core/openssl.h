// The part of OpenSSL that kvflow calls, which 1.1.1 to 4 have alike. It is loaded at run time, so the build
// needs no headers. A test compares these declarations with the real ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace kvflow::openssl {

constexpr int kTls13 = 0x0304;                  // TLS1_3_VERSION
constexpr int kSetMode = 33;                    // SSL_CTRL_MODE
constexpr int kSetMinVersion = 123;             // SSL_CTRL_SET_MIN_PROTO_VERSION
constexpr int kSetGroups = 92;                  // SSL_CTRL_SET_GROUPS_LIST
constexpr long kReleaseBuffers = 0x10;          // SSL_MODE_RELEASE_BUFFERS
constexpr uint64_t kAllowNoKeyExchange = 1024;  // SSL_OP_ALLOW_NO_DHE_KEX
constexpr int kVerifyPeer = 1;                  // SSL_VERIFY_PEER
constexpr int kWantRead = 2;                    // SSL_ERROR_WANT_READ
constexpr int kUpdateOwnKey = 0;                // SSL_KEY_UPDATE_NOT_REQUESTED
constexpr size_t kRecordNbytes = 16384;         // SSL3_RT_MAX_PLAIN_LENGTH
constexpr int kPending = 10;                    // BIO_CTRL_PENDING
constexpr int kGetTag = 0x10;                   // EVP_CTRL_AEAD_GET_TAG
constexpr int kSetTag = 0x11;                   // EVP_CTRL_AEAD_SET_TAG

using ClientKey = unsigned(void* ssl, const char* hint, char* identity, unsigned max_identity, char* key,
                           unsigned max_key);
using ServerKey = unsigned(void* ssl, const char* identity, char* key, unsigned max_key);

#define KVFLOW_OPENSSL(X)                                                                                 \
  X(OpenSSL_version, const char*(int))                                                                    \
  X(ERR_clear_error, void())                                                                              \
  X(ERR_get_error, unsigned long())                                                                       \
  X(ERR_reason_error_string, const char*(unsigned long))                                                  \
  X(BIO_s_mem, const void*())                                                                             \
  X(BIO_new, void*(const void*))                                                                          \
  X(BIO_ctrl, long(void*, int, long, void*))                                                              \
  X(BIO_read, int(void*, void*, int))                                                                     \
  X(BIO_write, int(void*, const void*, int))                                                              \
  X(TLS_method, const void*())                                                                            \
  X(SSL_CTX_new, void*(const void*))                                                                      \
  X(SSL_CTX_ctrl, long(void*, int, long, void*))                                                          \
  X(SSL_CTX_clear_options, uint64_t(void*, uint64_t))                                                     \
  X(SSL_CTX_set_ciphersuites, int(void*, const char*))                                                    \
  X(SSL_CTX_set_num_tickets, int(void*, size_t))                                                          \
  X(SSL_set_verify, void(void*, int, void*))                                                              \
  X(SSL_CTX_set_psk_client_callback, void(void*, ClientKey*))                                             \
  X(SSL_CTX_set_psk_server_callback, void(void*, ServerKey*))                                             \
  X(SSL_new, void*(void*))                                                                                \
  X(SSL_free, void(void*))                                                                                \
  X(SSL_set_bio, void(void*, void*, void*))                                                               \
  X(SSL_set_ex_data, int(void*, int, void*))                                                              \
  X(SSL_get_ex_data, void*(const void*, int))                                                             \
  X(SSL_set_connect_state, void(void*))                                                                   \
  X(SSL_set_accept_state, void(void*))                                                                    \
  X(SSL_do_handshake, int(void*))                                                                         \
  X(SSL_session_reused, int(const void*))                                                                 \
  X(SSL_get_error, int(const void*, int))                                                                 \
  X(SSL_read, int(void*, void*, int))                                                                     \
  X(SSL_write, int(void*, const void*, int))                                                              \
  X(SSL_key_update, int(void*, int))                                                                      \
  X(SSL_export_keying_material, int(void*, void*, size_t, const char*, size_t, const void*, size_t, int)) \
  X(EVP_aes_128_gcm, const void*())                                                                       \
  X(EVP_CIPHER_CTX_new, void*())                                                                          \
  X(EVP_CIPHER_CTX_free, void(void*))                                                                     \
  X(EVP_CIPHER_CTX_ctrl, int(void*, int, int, void*))                                                     \
  X(EVP_CipherInit_ex, int(void*, const void*, void*, const void* key, const void* nonce, int seal))      \
  X(EVP_CipherUpdate, int(void*, void* out, int*, const void* in, int))                                   \
  X(EVP_CipherFinal_ex, int(void*, void*, int*))

struct Library {
#define KVFLOW_DECLARE(name, signature) std::add_pointer_t<signature> name;
  KVFLOW_OPENSSL(KVFLOW_DECLARE)
#undef KVFLOW_DECLARE
};

}  // namespace kvflow::openssl
