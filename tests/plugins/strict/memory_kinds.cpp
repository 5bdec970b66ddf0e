// The CPU's compiler has one kind of memory. So a program's moves become copies, and what lies on the host is
// tracked here: a parameter must be given a buffer of its own kind, and may give its memory only to such.
#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "strict.h"

namespace strict {
namespace {

constexpr std::string_view kOnHost = "mhlo.memory_kind = \"pinned_host\"";

std::mutex kinds_mutex;
auto& kinds_of_programs = *new std::map<PJRT_LoadedExecutable*, MemoryKinds>;
auto& host_buffers = *new std::set<PJRT_Buffer*>;

// Each starts at its type, and ends before the next one.
std::vector<std::string_view> entries_of(std::string_view list) {
  std::vector<std::string_view> entries;
  for (size_t at = list.find("tensor<"); at != std::string_view::npos;) {
    const size_t next = list.find("tensor<", at + 1);
    entries.push_back(list.substr(at, next - at));
    at = next;
  }
  return entries;
}

void replace_all(std::string& text, std::string_view old, std::string_view replacement) {
  for (size_t at = text.find(old); at != std::string::npos; at = text.find(old, at + replacement.size()))
    text.replace(at, old.size(), replacement);
}

}  // namespace

MemoryKinds take_memory_kinds(std::string& program) {
  MemoryKinds kinds;
  const size_t main = program.find("func.func @main(");
  if (main == std::string::npos) return kinds;
  const std::string_view signature = std::string_view(program).substr(main, program.find('\n', main) - main);
  const size_t arrow = signature.find(") -> ");
  const auto is_on_host = [](std::string_view entry) {
    return entry.find(kOnHost) != std::string_view::npos;
  };
  for (const std::string_view result : entries_of(signature.substr(std::min(arrow, signature.size()))))
    kinds.results.push_back(is_on_host(result));
  for (const std::string_view parameter : entries_of(signature.substr(0, arrow))) {
    constexpr std::string_view kAlias = "tf.aliasing_output = ";
    kinds.parameters.push_back(is_on_host(parameter));
    if (const size_t alias = parameter.find(kAlias); alias != std::string_view::npos) {
      if (kinds.results.at(std::stoul(std::string(parameter.substr(alias + kAlias.size())))) !=
          is_on_host(parameter))
        abort_because("a parameter gives its memory to a result of another kind");
    }
  }
  replace_all(program, kOnHost, "mhlo.memory_kind = \"device\"");
  constexpr std::string_view kCall = "stablehlo.custom_call",
                             kMove = "{call_target_name = \"annotate_device_placement\"";
  for (size_t at = program.find(kMove); at != std::string::npos; at = program.find(kMove, at)) {
    program.erase(at, program.find("}}", at) + 2 - at);
    program.replace(program.rfind(kCall, at), kCall.size(), "stablehlo.optimization_barrier");
  }
  return kinds;
}

void note_memory_kinds(PJRT_LoadedExecutable* program, std::optional<MemoryKinds> kinds) {
  const std::scoped_lock lock(kinds_mutex);
  kinds_of_programs.erase(program);
  if (kinds) kinds_of_programs.emplace(program, *std::move(kinds));
}

void check_memory_kinds(PJRT_LoadedExecutable* program, std::span<PJRT_Buffer* const> arguments,
                        std::span<PJRT_Buffer* const> results) {
  const std::scoped_lock lock(kinds_mutex);
  const auto found = kinds_of_programs.find(program);
  if (found == kinds_of_programs.end()) return;
  const auto& [of_parameters, of_results] = found->second;
  for (size_t i = 0; i < std::min(arguments.size(), of_parameters.size()); ++i) {
    if (host_buffers.contains(arguments[i]) != of_parameters[i])
      abort_because("an argument is not in its parameter's kind of memory");
  }
  for (size_t i = 0; i < std::min(results.size(), of_results.size()); ++i) {
    if (of_results[i]) host_buffers.insert(results[i]);
  }
}

void forget_memory_kind(PJRT_Buffer* buffer) {
  const std::scoped_lock lock(kinds_mutex);
  host_buffers.erase(buffer);
}

}  // namespace strict
