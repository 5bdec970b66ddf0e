#include "runtime/runtime.h"

#include <atomic>
#include <limits>
#include <mutex>
#include <set>
#include <utility>

#include "base/process.h"
#include "base/protobuf.h"
#include "base/settings.h"

namespace lazuli::runtime {
namespace {

std::mutex start_mutex;
std::atomic<Runtime*> started = nullptr;
// Never destroyed, like the runtime.
auto& job_peers = *new std::shared_ptr<Peers>;

int64_t memory_limit_of(pjrt::Client& client, const Backend& backend) {
  return client.devices().front().memory_limit().value_or(
      backend.shares_host_memory() ? process::memory_bytes() : std::numeric_limits<int64_t>::max());
}

}  // namespace

Runtime::Runtime(Platform platform)
    : platform_(std::move(platform)),
      client_(platform_.connect()),
      backend_(platform_.make_backend(platform_, client_)),
      compiler_(*backend_, client_,
                {platform_.library, platform_.compile_options, memory_limit_of(client_, *backend_),
                 platform_.environment}) {
  // One of several replicas has one device, and so has a mesh.
  const int64_t named = platform_.job.size > 1 || wants_spmd() ? 1 : std::ssize(client_.devices());
  require(named <= kMaxDevices, ErrorKind::kValue,
          "the PJRT plugin {} has {} devices, and PyTorch can name {}; more need SPMD mode from the start",
          platform_.library, named, kMaxDevices);
  for (int index = 0; index < named; ++index) {
    devices_.emplace_back(index, client_.devices()[index], compiler_, *backend_);
    device_ids_.push_back(client_.devices()[index].id());
  }
  backend_->start(client_.devices().front().plugin(), platform_.library);
  process::watch_for_forks();
  tape::diagnostics::read_settings();
  if (wants_spmd()) use_spmd();
}

bool Runtime::wants_spmd() { return settings::flag("XLA_USE_SPMD"); }

void Runtime::set_peers(std::shared_ptr<Peers> peers) { job_peers = std::move(peers); }

void Runtime::use_spmd() {
  if (is_spmd_) return;
  const std::shared_ptr<Peers> peers = job_peers;
  require(
      peers || !client_.spans_processes(), ErrorKind::kValue,
      "the PJRT plugin {} has devices on other hosts, but nothing says where their processes are; start the "
      "job with torchrun, or on a TPU slice set TPU_WORKER_HOSTNAMES and TPU_WORKER_ID",
      platform_.library);
  compile::MeshCompiler mesh = peers ? join(peers) : compile::MeshCompiler{client_.device_ids()};
  Fleet fleet{.size = std::ssize(mesh.device_ids), .shares_host_memory = backend_->shares_host_memory()};
  for (pjrt::Device& hardware : client_.devices()) fleet.own.push_back(&hardware);
  if (peers) {
    fleet.first = peers->rank() * fleet.own_count();
    lockstep_ = std::make_unique<Lockstep>(peers);
  }
  device_ids_ = mesh.device_ids;
  compiler_.spread_over(std::move(mesh));
  devices_.front().spread_over(std::move(fleet), lockstep_.get());
  is_spmd_ = true;
}

// It waits on this thread, since the runtime may be starting under its lock. The peers have all been seen.
compile::MeshCompiler Runtime::join(const std::shared_ptr<Peers>& peers) {
  require(backend_->has_transport() || client_.spans_processes(), ErrorKind::kNotImplemented,
          "SPMD over {} processes: the PJRT plugin {} does not connect the devices of different processes",
          peers->size(), platform_.library);
  constexpr int kId = 1;
  std::string own;
  for (const int64_t id : client_.device_ids()) own += protobuf::number_field(kId, id);
  std::vector<int64_t> ids;
  for (int64_t process = 0; const std::string& each : peers->all_gather(own)) {
    const std::vector<int64_t> theirs = protobuf::Message(each).numbers(kId);
    require(theirs.size() == client_.devices().size(), ErrorKind::kValue,
            "under SPMD every process needs as many devices, but process {} has {} and process {} has {}",
            peers->rank(), client_.devices().size(), process, theirs.size());
    ids.insert(ids.end(), theirs.begin(), theirs.end());
    ++process;
  }
  if (backend_->has_transport()) return backend_->join_devices(client_, peers);
  require(std::set(ids.begin(), ids.end()).size() == ids.size(), ErrorKind::kValue,
          "each process needs devices of its own, but the PJRT plugin {} gave them the devices {}",
          platform_.library, ids);
  return {std::move(ids)};
}

pjrt::NamedValues Runtime::attributes_of(int64_t physical_device) const {
  require(0 <= physical_device && physical_device < physical_device_count(), ErrorKind::kIndex,
          "the device {} is out of range: there are {}", physical_device, physical_device_count());
  const bool is_known_to_plugin = lockstep_ == nullptr || client_.spans_processes();
  pjrt::NamedValues attributes =
      is_known_to_plugin ? client_.attributes_of_device(device_ids_[physical_device]) : pjrt::NamedValues{};
  attributes["kind"] = client_.devices().front().kind();
  return attributes;
}

Runtime& Runtime::get() {
  if (Runtime* runtime = if_started()) [[likely]] {
    return *runtime;
  }
  Platform platform = Platform::from_settings();
  const auto give_way = platform.give_way;
  try {
    const std::scoped_lock lock(start_mutex);
    if (if_started() == nullptr) started = new Runtime(std::move(platform));
    return *started;
  } catch (const Error& error) {
    // The other kinds are mistakes in the settings.
    if (!give_way || error.kind() == ErrorKind::kValue || error.kind() == ErrorKind::kNotImplemented) throw;
    give_way(error.what());
  }
  return get();
}

Runtime* Runtime::if_started() { return started.load(std::memory_order_acquire); }

Device& Runtime::device(int64_t index) {
  require(index == 0 || !is_spmd_, ErrorKind::kIndex,
          "the device xla:{} is out of range: under SPMD, xla:0 stands for all the devices", index);
  require(0 <= index && index < device_count(), ErrorKind::kIndex,
          "the device xla:{} is out of range: this process has {} XLA device{}{}", index, device_count(),
          device_count() == 1 ? "" : "s",
          backend_->shares_host_memory() ? " (CPU_NUM_DEVICES sets the number)" : "");
  return devices_[index];
}

}  // namespace lazuli::runtime
