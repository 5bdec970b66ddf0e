#include "hlo/host_memory.h"

#include <algorithm>

#include "hlo/target.h"

namespace lazuli::hlo {
namespace {

// PJRT's names of the kinds of memory.
constexpr std::string_view kHost = "pinned_host", kDevice = "device";

std::string attributes_of_move(std::string_view kind) {
  return fmt::format(
      "call_target_name = \"annotate_device_placement\", has_side_effect = true, "
      "mhlo.frontend_attributes = {{_xla_buffer_placement = \"{}\"}}",
      kind);
}

Value moved(Value x, std::string_view kind) {
  return emit("stablehlo.custom_call", {x}, x.type(), attributes_of_move(kind));
}

bool is_move(const Node& node, std::string_view kind) {
  return node.op == "stablehlo.custom_call" && target().has.host_memory &&
         node.attributes == attributes_of_move(kind);
}

}  // namespace

Value to_host(Value x) { return x.is_on_host() || !target().has.host_memory ? x : moved(x, kHost).on_host(); }

Value to_device(Value x) { return x.is_on_host() ? moved(x, kDevice) : x; }

Values to_device(Values values) {
  for (Value& value : values) value = to_device(value);
  return values;
}

bool is_store(const Node& node) { return is_move(node, kHost); }
bool is_fetch(const Node& node) { return is_move(node, kDevice); }

Values placed_as(Values values, const Values& models) {
  for (size_t i = 0; i < std::min(values.size(), models.size()); ++i)
    values[i] = values[i].on_host(models[i].is_on_host());
  return values;
}

std::string memory_kind_attribute(Value x) {
  return x.is_on_host() ? fmt::format("mhlo.memory_kind = \"{}\"", kHost) : "";
}

}  // namespace lazuli::hlo
