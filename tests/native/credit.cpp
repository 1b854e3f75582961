// Eviction by credit finds more than plain LRU where keys come back late, and no less where a credit is
// useless.
#include "store/credit.h"

#include <map>
#include <random>
#include <unordered_map>

#include "rig.h"

namespace kvflow::testing {
namespace {

using store::Credit;
using store::Ghosts;

constexpr uint64_t kBlockNbytes = 4096;
constexpr int kBlocks = 400, kPromptBlocks = 4;

// Each request names a prompt, and no two prompts share a block.
using Trace = std::vector<int>;

uint64_t hash(uint64_t number) {
  for (int round = 0; round < 3; ++round) number = (number ^ number >> 31) * 0x9e3779b97f4a7c15 + 1;
  return number;
}

// Calls a Credit as a node's index does. With `lru` it ignores the ranks.
class Cache {
 public:
  explicit Cache(bool lru, int blocks = kBlocks)
      : lru_(lru), blocks_(blocks), credit_(blocks * kBlockNbytes) {}

  // Returns how many leading blocks were found. With `decode`, the prompt is read again right after its put.
  int serve(int prompt, bool decode = false) {
    const int head = prompt * kPromptBlocks, tail = head + kPromptBlocks - 1;
    int found = 0;
    while (found < kPromptBlocks && values_.count(head + found)) ++found;
    for (int key = tail; key >= head; --key) use(key, true);
    for (int key = tail; key >= head; --key) {
      if (!use(key, false)) put(key);
    }
    while (values_.size() > blocks_) evict();
    for (int key = tail; decode && key >= head; --key) use(key, true);
    return found;
  }

 private:
  using Queue = std::multimap<store::Tick, int>;
  struct Value {
    Credit::History history;
    Queue::iterator place;
  };

  void enqueue(int key, Credit::History history) {
    values_[key] = {history, queue_.emplace(lru_ ? 0 : credit_.rank(history), key)};
  }

  void put(int key) { enqueue(key, credit_.stored(hash(key), kBlockNbytes, values_.size())); }

  bool use(int key, bool asked_for) {
    const auto value = values_.find(key);
    if (value == values_.end()) return false;
    credit_.used(value->second.history, kBlockNbytes, asked_for);
    queue_.erase(value->second.place);
    enqueue(key, value->second.history);
    return true;
  }

  void evict() {
    const int key = queue_.extract(queue_.begin()).mapped();
    credit_.evicted(hash(key), values_.extract(key).mapped().history);
  }

  const bool lru_;
  const size_t blocks_;
  Credit credit_;
  Queue queue_;
  std::unordered_map<int, Value> values_;
};

// In points of the blocks asked for.
double gain_over_lru(const Trace& trace, bool decode = false) {
  Cache credit(false), lru(true);
  int gain = 0;
  for (const int prompt : trace) gain += credit.serve(prompt, decode) - lru.serve(prompt, decode);
  return 100.0 * gain / kPromptBlocks / trace.size();
}

// Every other request is for one of 80 documents, which fit in the cache but for the prompts in between.
void add_documents(Trace& trace, int requests) {
  std::mt19937 random(1);
  const int first = trace.size();
  for (int i = 0; i < requests; ++i) trace.push_back(first + (i % 2 ? i + 80 : random() % 80));
}

// Every prompt comes back exactly once, soon enough for LRU. Any credit is wasted on it.
void add_pairs(Trace& trace, int requests) {
  const int first = trace.size() + 200;
  for (int i = 0; i < requests; ++i) trace.push_back(first + i / 2 - (i % 2 ? 40 : 0));
}

void check_gains() {
  Trace trace;
  add_documents(trace, 2000);
  CHECK(gain_over_lru(trace) > 10);
  CHECK(gain_over_lru(trace, true) > 10);
}

void check_useless_credit() {
  Trace trace;
  add_pairs(trace, 1000);
  CHECK(gain_over_lru(trace) > -1);
}

void check_change_of_traffic() {
  Trace trace;
  add_documents(trace, 1500);
  Cache cache(false);
  for (const int prompt : trace) cache.serve(prompt);
  trace.clear();
  add_pairs(trace, 1000);
  int found = 0;
  for (const int prompt : trace) found += cache.serve(prompt + 10'000);
  // Of the 460 prompts that come back, less than a capacity is lost to the old credit.
  CHECK(found > 460 * kPromptBlocks - kBlocks);
}

void check_first_scan(int blocks) {
  Cache cache(false, blocks);
  const int prompts = blocks / kPromptBlocks, hot = prompts / 4;
  for (int i = 0; i < 2 * hot; ++i) cache.serve(i % hot);
  for (int i = 0; i < 2 * prompts; ++i) cache.serve(hot + i);
  for (int i = 0; i < hot; ++i) CHECK(cache.serve(i) == kPromptBlocks);
}

void check_ghosts_outlive_growth() {
  constexpr int kKeys = 5000;
  Ghosts ghosts;
  for (int key = 0; key < kKeys; ++key) {
    ghosts.grow(4 * key);
    ghosts.add(hash(key), key);
    CHECK(ghosts.nbytes() <= std::max(16 * 4 * key, 64) + 0u);
  }
  int kept = 0, mistaken = 0;
  for (int key = 0; key < kKeys; ++key) kept += ghosts.take(hash(key)) == key;
  for (int key = 0; key < 2 * kKeys; ++key) mistaken += ghosts.take(hash(key)).has_value();
  CHECK(kept > 0.99 * kKeys && mistaken < 10);
}

}  // namespace

void test_credit() {
  check_gains();
  check_useless_credit();
  check_change_of_traffic();
  for (const int blocks : {16, kBlocks}) check_first_scan(blocks);
  check_ghosts_outlive_growth();
}

}  // namespace kvflow::testing
