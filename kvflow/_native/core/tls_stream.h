// A Stream inside the TLS records of another.
#pragma once

#include <deque>

#include "core/stream.h"
#include "core/tls.h"

namespace kvflow {

class TlsStream : public Stream {
 public:
  TlsStream(std::unique_ptr<Stream> carrier, std::shared_ptr<Tls> tls)
      : carrier_(std::move(carrier)), tls_(std::move(tls)) {}

  const char* transport() const override { return carrier_->transport(); }
  void open(std::function<void()> ready) override { carrier_->open(std::move(ready)); }
  bool arm(bool reading, bool writing) override;
  size_t read(char* into, size_t capacity) override;
  // Bytes count as written once the carrier has all of their records. Until then they are given again.
  size_t write(std::string_view bytes) override;
  size_t undelivered() const override;
  void reset_on_close() override { carrier_->reset_on_close(); }
  bool hung_up() override { return carrier_->hung_up(); }

 private:
  // A place in the stream at which a record ends.
  struct Boundary {
    uint64_t plain = 0, sealed = 0;
  };

  std::deque<Boundary>::const_iterator last_delivered() const;

  const std::unique_ptr<Stream> carrier_;
  const std::shared_ptr<Tls> tls_;
  Status ended_;
  Buffer unread_, unsent_;
  size_t sealing_ = 0;  // How many plain bytes `unsent_` stands for.
  uint64_t sent_ = 0;
  std::deque<Boundary> written_{1};  // Starts at one that has been delivered.
};

}  // namespace kvflow
