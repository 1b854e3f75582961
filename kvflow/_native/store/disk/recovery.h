// Finds what earlier runs left in the folders, without reading their data files.
#pragma once

#include "store/disk/ledger.h"

namespace kvflow::store::disk {

using Found = std::function<Disk::Owner(const Record&, Location)>;

// Gives the notes. No thread is running yet.
std::vector<std::string> recover(Ledger& ledger, const Found& found);

}  // namespace kvflow::store::disk
