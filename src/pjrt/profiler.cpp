#include "pjrt/profiler.h"

#include <unordered_map>

#include "base/attempt.h"
#include "base/protobuf.h"

namespace lazuli::pjrt {

// No package has the header of PJRT's profiler extension, which declares these.
struct ErrorArgs {
  size_t struct_size = sizeof(ErrorArgs);
  void* priv = nullptr;
  void* error;
  const char* message = nullptr;
  size_t message_size = 0;
};

struct CreateArgs {
  size_t struct_size = sizeof(CreateArgs);
  const char* options;
  size_t options_size;
  void* profiler = nullptr;
};

struct ProfilerArgs {
  size_t struct_size = sizeof(ProfilerArgs);
  void* profiler;
};

struct CollectArgs {
  size_t struct_size = sizeof(CollectArgs);
  void* profiler;
  char* buffer = nullptr;
  size_t buffer_size = 0;
};

namespace {

using protobuf::Message;
using protobuf::number_field;

struct ProfilerExtension {
  PJRT_Extension_Base base;
  const Profiler::Api* api;
};

// Field numbers from profiler_options.proto and xplane.proto.
constexpr int kDeviceTracerLevel = 3, kVersion = 5, kWantsHlo = 7;     // ProfileOptions
constexpr int kPlanes = 1;                                             // XSpace
constexpr int kName = 2, kLines = 3, kEventKinds = 4, kStatKinds = 5;  // XPlane
constexpr int kTimestamp = 3, kEvents = 4;                             // XLine
constexpr int kKind = 1, kOffset = 2, kDuration = 3, kStats = 4;       // XEvent
constexpr int kText = 5, kReference = 7;                               // XStat
constexpr int kDisplayName = 4;                                        // XEventMetadata
constexpr int kEntryKey = 1, kEntryValue = 2;                          // A map's entry
constexpr int64_t kPicoseconds = 1000;

using Names = std::unordered_map<int64_t, std::string_view>;

// A TPU names an event by the whole text of its instruction, and displays the instruction's name.
Names names_in(const Message& plane, int table) {
  Names names;
  for (const Message& entry : plane.messages(table)) {
    const Message kind = entry.message(kEntryValue);
    const std::string_view shown = table == kEventKinds ? kind.text(kDisplayName) : "";
    std::string_view name = shown.empty() ? kind.text(kName) : shown;
    if (name.starts_with('%')) name = name.substr(1, name.find(' ') - 1);
    names.emplace(entry.number(kEntryKey), name);
  }
  return names;
}

// A GPU names an event by its kernel, and has the instruction among the details.
std::string_view instruction_among(const Message& event, Names& stats) {
  for (const Message& stat : event.messages(kStats)) {
    if (stats[stat.number(kKind)] == "hlo_op")
      return stat.text(kText).empty() ? stats[stat.number(kReference)] : stat.text(kText);
  }
  return {};
}

}  // namespace

// Each function returns an error, or null.
struct Profiler::Api {
  size_t struct_size;
  void* priv;
  void (*destroy_error)(ErrorArgs*);
  void (*error_message)(ErrorArgs*);
  void* error_code;
  void* (*create)(CreateArgs*);
  void* (*destroy)(ProfilerArgs*);
  void* (*start)(ProfilerArgs*);
  void* (*stop)(ProfilerArgs*);
  void* (*collect)(CollectArgs*);

  template <typename Args>
  Args call(void* (*entry)(Args*), Args args) const {
    ErrorArgs failure{.error = entry(&args)};
    if (failure.error == nullptr) return args;
    error_message(&failure);
    const std::string message(failure.message, failure.message_size);
    destroy_error(&failure);
    fail("the plugin's profiler failed: {}", message);
  }
};

std::unique_ptr<Profiler> Profiler::start(const Plugin& plugin) {
  const auto* const extension =
      reinterpret_cast<const ProfilerExtension*>(plugin.extension(PJRT_Extension_Type_Profiler));
  if (extension == nullptr || extension->base.struct_size < sizeof(ProfilerExtension) ||
      extension->api == nullptr)
    return nullptr;
  const Api& api = *extension->api;
  const std::string options =
      number_field(kDeviceTracerLevel, 1) + number_field(kVersion, 1) + number_field(kWantsHlo, 1);
  const auto made = api.call(api.create, {.options = options.data(), .options_size = options.size()});
  std::unique_ptr<Profiler> profiler(new Profiler(api, made.profiler));
  api.call(api.start, {.profiler = made.profiler});
  return profiler;
}

Profiler::~Profiler() {
  error_of([&] { api_.call(api_.destroy, {.profiler = handle_}); });
}

std::string Profiler::finish() {
  api_.call(api_.stop, {.profiler = handle_});
  CollectArgs found = api_.call(api_.collect, {.profiler = handle_});
  // The header has the caller bring a buffer in a second call. XLA's plugins lend theirs in the first.
  std::string space(found.buffer_size, '\0');
  if (found.buffer != nullptr) {
    space.assign(found.buffer, found.buffer_size);
  } else if (!space.empty()) {
    found.buffer = space.data();
    api_.call(api_.collect, found);
  }
  // They also count a zero after the message, which may itself end in one.
  if (space.ends_with('\0') && error_of([&] { const Message whole(space); })) space.pop_back();
  return space;
}

std::vector<InstructionRun> instruction_runs_in(std::string_view xspace) {
  constexpr std::string_view kDevice = "/device:";
  std::vector<InstructionRun> runs;
  for (const Message& plane : Message(xspace).messages(kPlanes)) {
    if (!plane.text(kName).starts_with(kDevice)) continue;
    Names kinds = names_in(plane, kEventKinds), stats = names_in(plane, kStatKinds);
    for (const Message& line : plane.messages(kLines)) {
      const bool is_stream = line.text(kName).starts_with("Stream");
      if (!is_stream && line.text(kName) != "XLA Ops") continue;
      const std::string place =
          fmt::format("{} {}", plane.text(kName).substr(kDevice.size()), line.text(kName));
      for (const Message& event : line.messages(kEvents)) {
        const std::string_view own = is_stream ? instruction_among(event, stats) : "";
        runs.push_back({std::string(own.empty() ? kinds[event.number(kKind)] : own), place,
                        line.number(kTimestamp) + event.number(kOffset) / kPicoseconds,
                        event.number(kDuration) / kPicoseconds});
      }
    }
  }
  return runs;
}

}  // namespace lazuli::pjrt
