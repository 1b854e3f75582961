#include "backends/rdma/find_nics.h"

#include <cstring>

#include "backends/rdma/port_state.h"

namespace kvflow {
namespace {

Failure unusable(const std::string& why) { return Failure(Code::kDevice, why); }

Owned<verbs::Context> open(const verbs::Library& lib, verbs::Device* device, const std::string& name) {
  return owned(lib.ibv_open_device(device), lib.ibv_close_device, "opening " + name);
}

bool is_up(const Nic& nic) { return nic.query_port().state == verbs::kPortActive; }

// A port may get its entry later, so an index counts as wrong only if some of the ports that it is given for
// are up, and none of those has it.
template <class Condition>
void check_index(const Nics& nics, Condition given_for) {
  std::string faults;
  for (const auto& nic : nics) {
    if (!given_for(*nic) || !is_up(*nic)) continue;
    const PortState state = query_port_state(*nic);
    if (!state.own.empty() || !state.borrowed.empty()) return;
    faults += "; " + state.fault;
  }
  if (!faults.empty()) throw unusable("an index in the RDMA options names no entry" + faults);
}

// The ports that could be opened, and why others could not.
struct Survey {
  Nics nics;
  std::string present, faults;

  void add_device(const verbs::Library& lib, verbs::Device* device, const RdmaOptions& options) {
    const std::string name = lib.ibv_get_device_name(device);
    present += (present.empty() ? "" : ", ") + name;
    const auto chosen = [&](auto&& matches) {
      return options.devices.empty() || std::any_of(options.devices.begin(), options.devices.end(), matches);
    };
    if (!chosen([&](auto& choice) { return choice.substr(0, choice.find(':')) == name; })) return;
    int ports = 0;
    note(attempt([&] { ports = query_device(lib, open(lib, device, name).get()).phys_port_cnt; }));
    for (int port = 1; port <= ports; ++port) {
      if (!chosen(
              [&](auto& choice) { return choice == name || choice == name + ":" + std::to_string(port); }))
        continue;
      note(attempt(
          [&] { nics.push_back(std::make_unique<Nic>(lib, open(lib, device, name), name, port, options)); }));
    }
  }

  void note(const Status& status) { faults += status.ok() ? "" : "; " + status.text; }

  void require(const std::string& choice) const {
    if (std::none_of(nics.begin(), nics.end(),
                     [&](auto& nic) { return choice == nic->device || choice == nic->name; })) {
      throw unusable("RDMA device " + choice + " cannot be used; this host has " + present + faults);
    }
  }
};

}  // namespace

Nics find_nics(const verbs::Library& lib, const RdmaOptions& options) {
  int count = 0;
  const std::unique_ptr<verbs::Device*, void (*)(verbs::Device**)> list(lib.ibv_get_device_list(&count),
                                                                        lib.ibv_free_device_list);
  if (!list || count == 0) throw unusable("there is no RDMA device; see `ibv_devices`, and /dev/infiniband");
  std::vector<verbs::Device*> devices(list.get(), list.get() + count);
  std::sort(devices.begin(), devices.end(), [&](verbs::Device* one, verbs::Device* other) {
    return strverscmp(lib.ibv_get_device_name(one), lib.ibv_get_device_name(other)) < 0;
  });
  Survey survey;
  for (verbs::Device* device : devices) survey.add_device(lib, device, options);
  for (const std::string& choice : options.devices) survey.require(choice);
  for (const auto& [choice, index] : options.gid_indexes) {
    if (!choice.empty()) survey.require(choice);
    check_index(survey.nics, [given = index](const Nic& nic) { return nic.gid_index() == given; });
  }
  if (options.pkey_index) check_index(survey.nics, [](const Nic&) { return true; });
  // Waiting for ports that are down would hide that the others were refused.
  const bool none_up =
      std::none_of(survey.nics.begin(), survey.nics.end(), [](auto& nic) { return is_up(*nic); });
  if (survey.nics.empty() || (none_up && !survey.faults.empty()))
    throw unusable("no RDMA port can be used" + survey.faults);
  return std::move(survey.nics);
}

}  // namespace kvflow
