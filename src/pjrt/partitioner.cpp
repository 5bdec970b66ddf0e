#include "pjrt/partitioner.h"

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <utility>

#include "base/attempt.h"

namespace lazuli::pjrt {
namespace {

// No package has the header of PJRT's extension for custom partitioners, which declares these.
struct Text {
  const char* data;
  size_t size;
};

struct Operand {
  Text shape;
  bool has_sharding;
  Text sharding;
};

// The plugin calls `release(data)` when it has read the answer.
struct Header {
  int64_t api_version;
  void* data;
  void (*release)(void* data);
  bool has_error;
  PJRT_Error_Code code;
  Text message;
};

struct PartitionArgs {
  Header header;
  size_t operand_count;
  Operand* operands;
  Operand result;
  Text backend_config;
  Text module;
  Text* operand_shardings;
  Text result_sharding;
};

struct InferenceArgs {
  Header header;
  size_t operand_count;
  Operand* operands;
  Text result_shape;
  Text backend_config;
  bool has_result_sharding;
  Text result_sharding;
};

struct Callbacks {
  int64_t version = 0;
  Partitioner partitioner;
  void (*destroy)(Callbacks*);
  void (*partition)(Callbacks*, PartitionArgs*);
  void (*infer_sharding)(Callbacks*, InferenceArgs*);
  void (*propagate_user_sharding)(Callbacks*, Header*);
  bool may_replicate_side_effects = false;
};

struct RegisterArgs {
  size_t struct_size = sizeof(RegisterArgs);
  const char* name;
  size_t name_size;
  Callbacks* callbacks;
};

struct PartitionerExtension {
  PJRT_Extension_Base base;
  PJRT_Error* (*register_partitioner)(RegisterArgs*);
};

struct Answer {
  SplitCall call;
  std::vector<Text> operand_shardings;
  std::string error;
};

std::string_view view_of(Text text) { return {text.data, text.size}; }
Text text_of(const std::string& text) { return {text.data(), text.size()}; }

Answer& begin_answer(Header& header) {
  auto* const answer = new Answer;
  header.data = answer;
  header.release = [](void* data) { delete static_cast<Answer*>(data); };
  header.has_error = false;
  return *answer;
}

void partition(Callbacks* callbacks, PartitionArgs* args) {
  Answer& answer = begin_answer(args->header);
  WholeCall whole{.result_sharding = args->result.has_sharding ? view_of(args->result.sharding) : "",
                  .backend_config = view_of(args->backend_config)};
  for (const Operand& operand : std::span(args->operands, args->operand_count))
    whole.operand_shapes.push_back(view_of(operand.shape));
  if (const auto error = error_of([&] { answer.call = callbacks->partitioner(whole); })) {
    answer.error = error->what();
    args->header.has_error = true;
    args->header.code = PJRT_Error_Code_INTERNAL;
    args->header.message = text_of(answer.error);
    return;
  }
  for (const std::string& each : answer.call.operand_shardings)
    answer.operand_shardings.push_back(text_of(each));
  args->module = text_of(answer.call.module);
  args->operand_shardings = answer.operand_shardings.data();
  args->result_sharding = text_of(answer.call.result_sharding);
}

// Shardy propagates by the call's own rule, so these two have nothing to add.
void infer_sharding(Callbacks* /*callbacks*/, InferenceArgs* args) {
  begin_answer(args->header);
  args->has_result_sharding = false;
}

void propagate_user_sharding(Callbacks* /*callbacks*/, Header* header) { begin_answer(*header); }

}  // namespace

bool register_partitioner(const Plugin& plugin, std::string_view name, Partitioner partitioner) {
  const auto* const extension =
      reinterpret_cast<const PartitionerExtension*>(plugin.extension(PJRT_Extension_Type_Custom_Partitioner));
  if (extension == nullptr) return false;
  static std::mutex mutex;
  static auto& registered = *new std::map<std::pair<const Plugin*, std::string>, Callbacks>;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = registered.try_emplace(
      {&plugin, std::string(name)}, Callbacks{.partitioner = partitioner,
                                              .destroy = [](Callbacks* /*callbacks*/) {},
                                              .partition = partition,
                                              .infer_sharding = infer_sharding,
                                              .propagate_user_sharding = propagate_user_sharding});
  const std::string& kept = entry->first.second;
  Padded<RegisterArgs> args{{.name = kept.c_str(), .name_size = kept.size(), .callbacks = &entry->second}};
  if (is_new) plugin.check(extension->register_partitioner(&args.fields));
  return true;
}

}  // namespace lazuli::pjrt
