#include "device/cuda/sharing.h"

#include <sstream>

#include "device/cuda/driver.h"
#include "device/cuda/vmm.h"

namespace kvflow::cuda {
namespace {

constexpr const char* kVariable = "KVFLOW_CUDA_IPC";

Failure switched_off(const std::string& kinds) {
  return {Code::kDevice,
          "a reader on another GPU is not known to outlive the exporter's death, so CUDA IPC is off "
          "unless " +
              std::string(kVariable) + " names " + kinds};
}

bool has_legacy_handle(uint64_t address) {
  int has = 0;
  return library().cuPointerGetAttribute(&has, kHasLegacyIpc, address) == kSuccess && has;
}

}  // namespace

Importable::Importable() {
  const char* const given = getenv(kVariable);
  std::string text = given ? given : "";
  for (char& letter : text) letter = letter == ',' ? ' ' : std::tolower(static_cast<unsigned char>(letter));
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    if (word != "legacy" && word != "vmm")
      throw Failure(Code::kInvalid,
                    std::string(kVariable) + " takes legacy, vmm or both, not '" + word + "'");
    (word == "legacy" ? legacy_ : vmm_) = true;
  }
}

void Importable::check(HandleKind kind) const {
  if (kind == HandleKind::kLegacy && !legacy_) throw switched_off("legacy");
  if (kind == HandleKind::kVmm && !vmm_) throw switched_off("vmm");
}

void Importable::check_any() const {
  if (!legacy_ && !vmm_) throw switched_off("legacy or vmm");
}

std::string export_range(Range range) {
  Buffer out;
  if (!has_legacy_handle(range.begin)) {
    vmm::export_range(range, out.put(HandleKind::kVmm));
  } else if (mapping_at(range.begin).end == range.end) {
    LegacyHandle handle{};
    check(library().cuIpcGetMemHandle(&handle, range.begin), "exporting device memory");
    out.put(HandleKind::kLegacy).put(handle);
  } else {
    throw Failure(Code::kDevice, "a tensor spans two allocations");
  }
  return std::string(out.view());
}

void close_export(const IpcHandle& handle) {
  // A legacy handle lasts as long as its allocation.
  if (Reader in(handle.bytes); in.get<HandleKind>() == HandleKind::kVmm) vmm::close_export(in);
}

uint64_t import_range(const IpcHandle& handle, const Importable& importable, int index) {
  Reader in(handle.bytes);
  const auto kind = in.get<HandleKind>();
  importable.check(kind);
  if (kind == HandleKind::kVmm) return vmm::import_range(in, handle.nbytes, index);
  if (kind != HandleKind::kLegacy) throw malformed("an IPC handle of no known kind");
  uint64_t address = 0;
  check(library().cuIpcOpenMemHandle(&address, in.get<LegacyHandle>(), kImportWithPeerAccess),
        "importing device memory");
  return address;
}

void close_import(const IpcHandle& handle) {
  Reader in(handle.bytes);
  if (in.get<HandleKind>() == HandleKind::kVmm) return vmm::close_import(in, handle.address, handle.nbytes);
  library().cuIpcCloseMemHandle(handle.address);
}

}  // namespace kvflow::cuda
