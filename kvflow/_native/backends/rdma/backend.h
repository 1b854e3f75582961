// The `rdma` back end. Its handshake swaps the addresses of the two engines' ports.
#pragma once

#include "backends/backend.h"
#include "backends/rdma/verbs.h"

namespace kvflow {

// As `BackendType::Open`, on this library.
std::shared_ptr<Backend> open_rdma_backend(const Backend::Context& context, const verbs::Library& lib);

}  // namespace kvflow
