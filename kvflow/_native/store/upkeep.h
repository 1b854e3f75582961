// The calls that a node answers at once: listings, and catching up after an absence. Each takes a bounded
// time, so those that go through all of its values do so a page at a time.
#pragma once

#include "store/node.h"

namespace kvflow::store {

std::string upkeep(Node& node, Verb verb, Reader& body);

}  // namespace kvflow::store
