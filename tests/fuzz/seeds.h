// `fuzz-NAME --seeds=DIRECTORY` writes a target's valid inputs there. libFuzzer ignores flags with two
// dashes.
#pragma once

#include <fstream>
#include <map>
#include <string>

#include "../native/rig.h"

namespace kvflow::testing {

using Seeds = std::map<std::string, std::string>;

// Each target defines these two. `play` gives the first refusal that the input met.
Status play(std::string_view input);
Seeds seeds();

// A seed that is refused would leave all that lies behind the refusal unfuzzed.
inline void write_seeds(const std::string& directory) {
  for (const auto& [name, input] : seeds()) {
    const Status status = play(input);
    if (!status.ok()) std::fprintf(stderr, "seed %s is refused: %s\n", name.c_str(), status.text.c_str());
    CHECK(status.ok());
    CHECK(std::ofstream(directory + "/" + name) << input);
  }
}

}  // namespace kvflow::testing

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  constexpr std::string_view kFlag = "--seeds=";
  const std::string last = (*arguments)[*count - 1];
  if (last.rfind(kFlag, 0) != 0) return 0;
  kvflow::testing::write_seeds(last.substr(kFlag.size()));
  std::exit(0);
}

extern "C" int LLVMFuzzerTestOneInput(const char* input, size_t nbytes) {
  kvflow::testing::play({input, nbytes});
  return 0;
}
