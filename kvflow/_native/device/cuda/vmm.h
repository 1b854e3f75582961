// Shares a row of VMM mappings, such as torch's expandable segments. The exporter holds a descriptor for
// each, and the importer takes copies of them with `pidfd_getfd`: opening one through /proc would give
// another file.
#pragma once

#include "core/wire.h"
#include "device/cuda/pointers.h"

namespace kvflow::cuda::vmm {

// The others read what this writes.
void export_range(Range range, Buffer& out);
void close_export(Reader& in);

uint64_t import_range(Reader& in, uint64_t nbytes, int index);
void close_import(Reader& in, uint64_t address, uint64_t nbytes);

}  // namespace kvflow::cuda::vmm
