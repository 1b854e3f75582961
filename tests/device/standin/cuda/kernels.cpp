// Modules and launches. A launch runs the kernel's own source, thread by thread, and checks every access.
#include <algorithm>
#include <cstring>

#include "cuda.h"
#include "device/cuda/kernel.h"

namespace standin::cuda {
namespace {

using kvflow::cuda::Tile;

constexpr double kNewestPtx = 8.0;  // That of the oldest driver which kvflow takes.
constexpr unsigned kFewBlocks = 4;

auto& modules = *new std::map<void*, std::pair<int, std::string>>;  // Their GPUs, and their texts.
auto& functions = *new std::map<void*, int>;

struct Fault {};

// What one launch may read, or write.
class Reach {
 public:
  Reach(int gpu, unsigned wanted) : gpu_(gpu), wanted_(wanted) {}

  // Gives the allocations that hold these bytes.
  std::vector<End> add(uint64_t address, size_t nbytes) {
    std::vector<End> ends;
    for (uint64_t at = address; at < address + nbytes;) {
      const auto memory = allocation(at);
      if (!memory || access_of(*memory, gpu_) < wanted_) throw Fault{};
      const uint64_t begin = uint64_t(memory->address);
      by_end_[at = begin + memory->nbytes] = {begin, begin + memory->nbytes, memory->bytes};
      ends.push_back({memory, nullptr, 0});
    }
    return ends;
  }

  char* find(uint64_t address, size_t nbytes) {
    if (address < last_.begin || address >= last_.end) {
      const auto found = by_end_.upper_bound(address);
      if (found == by_end_.end() || address < found->second.begin) throw Fault{};
      last_ = found->second;
    }
    if (address % nbytes || address + nbytes > last_.end) throw Fault{};
    return last_.bytes + (address - last_.begin);
  }

 private:
  struct Range {
    uint64_t begin, end;
    char* bytes;
  };

  int gpu_;
  unsigned wanted_;
  std::map<uint64_t, Range> by_end_;
  Range last_{};
};

struct CheckedMemory {
  template <class Word>
  void load(Word& word, uint64_t from) {
    std::memcpy(&word, reads.find(from, sizeof word), sizeof word);
  }
  template <class Word>
  void store(uint64_t to, const Word& word) {
    std::memcpy(writes.find(to, sizeof word), &word, sizeof word);
  }

  Reach reads, writes;
};

// For the counts, and so that all of it is seen to be in use.
void note_touches(const Tile& tile, CheckedMemory& memory, std::vector<Copy>& touched) {
  const auto dsts = memory.writes.add(tile.dst, (tile.height - 1) * tile.dst_pitch + tile.width);
  const auto srcs = memory.reads.add(tile.src, (tile.height - 1) * tile.src_pitch + tile.width);
  for (size_t i = 0; i < std::max(dsts.size(), srcs.size()); ++i)
    touched.push_back({dsts[i % dsts.size()], srcs[i % srcs.size()], i ? 0 : tile.width, tile.height});
}

Task kernel_task(const Tile* table, unsigned count, unsigned threads) {
  CheckedMemory memory{{current_gpu(), kRead}, {current_gpu(), kReadWrite}};
  const End table_end = memory.reads.add(uint64_t(table), count * sizeof(Tile)).front();
  const auto* const tiles = reinterpret_cast<const Tile*>(memory.reads.find(uint64_t(table), alignof(Tile)));
  std::vector<Copy> touched{{table_end, table_end, 0, 0}};
  for (unsigned i = 0; i < count; ++i) note_touches(tiles[i], memory, touched);
  Task task = new_task(std::move(touched));
  for (const Copy& copy : task.copies) task.fails |= orphaned(*copy.src.memory);
  task.kernel = [=, launched = std::vector(tiles, tiles + count)]() mutable {
    // The device reads the table only now.
    if (std::memcmp(tiles, launched.data(), count * sizeof(Tile))) return false;
    try {
      // Backwards, since threads run in no order.
      for (unsigned thread = threads; thread-- > 0;) copy_tiles(memory, tiles, count, thread, threads);
    } catch (Fault) {
      return false;
    }
    return true;
  };
  return task;
}

}  // namespace

EXPORT int cuModuleLoadData(void** module, const void* image) {
  return unsafe_call(__func__, [&](Lock&) {
    if (state().settings["no_jit"]) throw Failure{kNoJit, "no compiler"};
    const std::string text = static_cast<const char*>(image);
    const size_t version = text.find(".version ");
    insist(version != text.npos && atof(&text[version + 9]) <= kNewestPtx, "PTX that is too new", kNewerPtx);
    modules[*module = new_handle()] = {current_gpu(), text};
  });
}

EXPORT int cuModuleGetFunction(void** function, void* module, const char* name) {
  return unsafe_call(__func__, [&](Lock&) {
    insist(modules.count(module), "unknown module", kInvalidHandle);
    const auto& [gpu, text] = modules[module];
    if (text.find(std::string(".entry ") + name + "(") == text.npos)
      throw Failure{kNotFound, "no such kernel"};
    functions[*function = new_handle()] = gpu;
  });
}

EXPORT int cuLaunchKernel(void* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                          unsigned block_y, unsigned block_z, unsigned shared_nbytes, void* stream,
                          void** arguments, void** extra) {
  return context_call(__func__, [&](Lock&) {
    insist(functions.count(function) && functions[function] == current_gpu(), "kernel of another context",
           kInvalidHandle);
    insist(blocks > 0 && grid_y * grid_z * block_y * block_z == 1 && threads == kvflow::cuda::kBlockThreads &&
               !shared_nbytes && !extra,
           "a launch of the wrong shape");
    if (blocks > kFewBlocks) violate("a kernel on many SMs");
    state().gauges["launched_blocks"] += blocks;
    Task task;
    try {
      task = kernel_task(*static_cast<const Tile**>(arguments[0]), *static_cast<unsigned*>(arguments[1]),
                         blocks * threads);
    } catch (Fault) {
      violate("a kernel with a bad address");
      task.fails = true;
    }
    submit(stream, std::move(task));
  });
}

}  // namespace standin::cuda
