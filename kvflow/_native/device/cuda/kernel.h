// The gather and scatter kernel. `make ptx` compiles it to kernel.ptx.inc, which is what ships.
//
// It includes nothing, and its threads share nothing, so tests can also run it as host code.
#pragma once

namespace kvflow::cuda {

using Address = unsigned long long;

// Evenly spaced rows, which one warp copies.
struct Tile {
  Address dst, src;
  Address dst_pitch, src_pitch;
  unsigned width, height;
};

// A block of this many threads fills an SM, so a launch keeps to as many SMs as it has blocks.
constexpr unsigned kWarpThreads = 32, kBlockThreads = 1024;

struct alignas(16) Bytes16 {
  unsigned long long low, high;
};

#ifdef __CUDACC__
#define KVFLOW_KERNEL_CODE __device__ __forceinline__
#define KVFLOW_UNROLL _Pragma("unroll")
#else
#define KVFLOW_KERNEL_CODE inline
#define KVFLOW_UNROLL
#endif

// Neighbouring lanes take neighbouring words, so that their accesses merge. A lane loads several words before
// it stores any, since a few SMs fill the bus only with many loads in flight.
template <class Word, class Memory>
KVFLOW_KERNEL_CODE void copy_tile(Memory& memory, const Tile& tile, unsigned lane) {
  constexpr unsigned kInFlight = 4;
  const unsigned row_words = tile.width / sizeof(Word), words = row_words * tile.height;
  for (unsigned first = lane; first < words; first += kInFlight * kWarpThreads) {
    Word loaded[kInFlight];
    Address to[kInFlight];
    KVFLOW_UNROLL
    for (unsigned i = 0; i < kInFlight; ++i) {
      const unsigned word = first + i * kWarpThreads;
      if (word >= words) break;
      const unsigned row = word / row_words, column = (word - row * row_words) * sizeof(Word);
      to[i] = tile.dst + row * tile.dst_pitch + column;
      memory.load(loaded[i], tile.src + row * tile.src_pitch + column);
    }
    KVFLOW_UNROLL
    for (unsigned i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpThreads < words) memory.store(to[i], loaded[i]);
    }
  }
}

// The work of one of `threads`.
template <class Memory>
KVFLOW_KERNEL_CODE void copy_tiles(Memory& memory, const Tile* tiles, unsigned count, unsigned thread,
                                   unsigned threads) {
  const unsigned lane = thread % kWarpThreads, warps = threads / kWarpThreads;
  for (unsigned index = thread / kWarpThreads; index < count; index += warps) {
    const Tile tile = tiles[index];
    const Address bits = tile.dst | tile.src | tile.dst_pitch | tile.src_pitch | tile.width;
    if (bits % 16 == 0) {
      copy_tile<Bytes16>(memory, tile, lane);
    } else if (bits % 4 == 0) {
      copy_tile<unsigned>(memory, tile, lane);
    } else {
      copy_tile<unsigned char>(memory, tile, lane);
    }
  }
}

#ifdef __CUDACC__
// Each byte is touched once, so it is marked as the first to leave the caches, ahead of the model's.
struct StreamedMemory {
  template <class Word>
  KVFLOW_KERNEL_CODE void load(Word& word, Address from) {
    word = __ldcs(reinterpret_cast<const Word*>(from));
  }
  template <class Word>
  KVFLOW_KERNEL_CODE void store(Address to, Word word) {
    __stcs(reinterpret_cast<Word*>(to), word);
  }
  KVFLOW_KERNEL_CODE void load(Bytes16& word, Address from) {
    const ulonglong2 both = __ldcs(reinterpret_cast<const ulonglong2*>(from));
    word = {both.x, both.y};
  }
  KVFLOW_KERNEL_CODE void store(Address to, Bytes16 word) {
    __stcs(reinterpret_cast<ulonglong2*>(to), ulonglong2{word.low, word.high});
  }
};

extern "C" __global__ void __launch_bounds__(kBlockThreads, 1)
    kvflow_copy_tiles(const Tile* tiles, unsigned count) {
  StreamedMemory memory;
  copy_tiles(memory, tiles, count, blockIdx.x * kBlockThreads + threadIdx.x, gridDim.x * kBlockThreads);
}
#endif

}  // namespace kvflow::cuda
