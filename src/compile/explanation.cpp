#include "compile/explanation.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <ranges>
#include <set>
#include <tuple>

namespace lazuli::compile {
namespace {

constexpr size_t kGraphsRemembered = 64;

// A run that compiles this many of so many launches in a row is told.
constexpr size_t kTooManyCompiles = 12;
constexpr int64_t kLaunchesWatched = 100;

using tape::diagnostics::Topic;
using Difference = std::optional<std::string>;

template <typename T>
std::string changed(std::string_view what, const T& before, const T& now) {
  return fmt::format("{} was {}, is now {}", what, before, now);
}

Difference compare(std::string_view what, const hlo::Type& before, const hlo::Type& now) {
  if (before.dims != now.dims) return changed(what, before.dims, now.dims);
  if (before.dtype != now.dtype) return changed(what, before.dtype, now.dtype);
  return std::nullopt;
}

std::string text_of(const hlo::ShardingRef& sharding) { return sharding ? sharding->text() : "{replicated}"; }

Difference compare_inputs(const tape::Graph& before, const tape::Graph& now, int32_t input) {
  const tape::Graph::Input &was = before.inputs[input], &is = now.inputs[input];
  const std::string what = fmt::format("input {}", input);
  if (key_of(was.sharding) == key_of(is.sharding)) return compare(what, was.type, is.type);
  return changed("the sharding of " + what, text_of(was.sharding), text_of(is.sharding));
}

std::string operator_at(const tape::Graph& graph, size_t i) {
  const tape::Origin* const origin = i < graph.origins.size() ? graph.origins[i].get() : nullptr;
  return fmt::format("operator {} ({}{})", i, graph.ops[i]->qualified_name(),
                     origin != nullptr && !origin->file.empty()
                         ? fmt::format(", from {}:{}", origin->file, origin->line)
                         : "");
}

Difference compare_ops(const std::string& what, const tape::Op& before, const tape::Op& now) {
  const auto was = before.attributes({}), is = now.attributes({});
  if (const auto [old, fresh] = std::ranges::mismatch(was, is); old != was.end() && fresh != is.end())
    return fmt::format("{} had {}, and now has {}", what, *old, *fresh);
  for (size_t i = 0; i < std::min(before.result_types.size(), now.result_types.size()); ++i) {
    if (auto found = compare("the result of " + what, before.result_types[i], now.result_types[i]))
      return found;
  }
  return fmt::format(
      "{} has {}", what,
      now.role == tape::Op::Role::kCall ? "another body" : "other strides, or numbers of another type");
}

Difference compare_records(const tape::Graph& before, const tape::Graph& now) {
  for (size_t i = 0, operand = 0; i < std::min(before.ops.size(), now.ops.size()); ++i) {
    const tape::Op &was = *before.ops[i], &is = *now.ops[i];
    if (was.name != is.name)
      return changed(fmt::format("operator {}", i), was.qualified_name(), is.qualified_name());
    if (was.operand_types.size() != is.operand_types.size())
      return changed("the number of tensors that " + operator_at(now, i) + " takes", was.operand_types.size(),
                     is.operand_types.size());
    for (const size_t end = operand + is.operand_types.size(); operand < end; ++operand) {
      const int32_t number = now.operands[operand];
      if (before.operands[operand] != number) return operator_at(now, i) + " takes another tensor";
      if (auto found = number < 0 ? compare_inputs(before, now, ~number) : std::nullopt) return found;
    }
    if (was.fingerprint != is.fingerprint) return compare_ops(operator_at(now, i), was, is);
  }
  if (before.ops.size() == now.ops.size()) return std::nullopt;
  return changed("the number of operators", before.ops.size(), now.ops.size());
}

// Each pair of a size and its bucket once, where it first occurs.
std::string describe_buckets(const tape::Graph& graph, const tape::Graph& padded) {
  constexpr size_t kMostNamed = 3;
  std::set<std::pair<int64_t, int64_t>> seen;
  std::vector<std::string> sizes;
  const auto describe = [&](const hlo::Type& real, const hlo::Type& roomy, const auto& name) {
    for (int64_t i = 0; i < real.rank() && sizes.size() < kMostNamed; ++i) {
      if (real.dims[i] != roomy.dims[i] && seen.emplace(real.dims[i], roomy.dims[i]).second) {
        sizes.push_back(fmt::format("dimension {} of {} ({} {}) varies, and is padded from {} to {}", i,
                                    name(), real.dtype, real.dims, real.dims[i], roomy.dims[i]));
      }
    }
  };
  for (size_t i = 0; i < graph.inputs.size(); ++i)
    describe(graph.inputs[i].type, padded.inputs[i].type, [&] { return fmt::format("input {}", i); });
  for (size_t i = 0; i < graph.ops.size() && sizes.empty(); ++i) {
    describe(graph.ops[i]->result_types[0], padded.ops[i]->result_types[0],
             [&] { return "the result of " + operator_at(graph, i); });
  }
  if (sizes.empty()) sizes.emplace_back("what varies fills its bucket, or is a number");
  return fmt::format("\n  one program serves the whole bucket: {}", fmt::join(sizes, "; "));
}

void explain_if_asked(const auto& text) {
  if (tape::diagnostics::explains()) tape::diagnostics::post(Topic::kExplanation, text());
}

auto likeness(const tape::Graph& first, const tape::Graph& second) {
  const auto common = [&](auto property) {
    return std::ranges::mismatch(first.ops, second.ops, {}, property, property).in1 - first.ops.begin();
  };
  return std::tuple(common(&tape::Op::name), first.ops.size() == second.ops.size(),
                    common(&tape::Op::fingerprint));
}

}  // namespace

std::string first_difference(const tape::Graph& before, const tape::Graph& now) {
  if (auto found = compare_records(before, now)) return *std::move(found);
  if (before.outputs.size() != now.outputs.size())
    return changed("the number of results that are still in use", before.outputs.size(), now.outputs.size());
  if (!std::ranges::equal(before.outputs, now.outputs, {}, &tape::Graph::Output::value,
                          &tape::Graph::Output::value))
    return "other results are still in use";
  for (size_t i = 0; i < now.inputs.size(); ++i) {
    const bool was_kept = before.inputs[i].donation == tape::Graph::kKept,
               is_kept = now.inputs[i].donation == tape::Graph::kKept;
    if (was_kept != is_kept)
      return changed(fmt::format("input {}", i), was_kept ? "in use" : "free", is_kept ? "in use" : "free") +
             " after the step";
  }
  if (before.precision != now.precision) return "the precision of matmuls has changed";
  if (before.target.key() != now.target.key()) return "a setting of the device has changed";
  if (before.key() != now.key()) return "its results go to other storages";
  return "nothing: the compile options have changed, or XLA_COMPILATION_CACHE_SIZE is too small";
}

void Explainer::note_part(const tape::Graph& graph) {
  explain_if_asked([&] {
    return fmt::format("compiling {} operators from {} on, apart from the rest of their graph",
                       graph.ops.size(), graph.ops.front()->qualified_name());
  });
}

void Explainer::note_replay(const tape::Graph& graph) {
  explain_if_asked([&] {
    return fmt::format("replaying a small graph of {} operators on the host, which spares a compile",
                       graph.ops.size());
  });
}

void Explainer::note_true_shapes(const tape::Graph& graph, std::span<const size_t> ops) {
  explain_if_asked([&] {
    return fmt::format("{} cannot be padded{}, and so keeps its true shape and compiles for each size",
                       operator_at(graph, ops.front()),
                       ops.size() > 1 ? fmt::format(", like {} more", ops.size() - 1) : "");
  });
}

void Explainer::note_refusal(const Error& error) {
  explain_if_asked([&] { return fmt::format("a graph keeps its true shapes, because {}", error.what()); });
}

void Explainer::note_compile(const tape::Graph& graph, int64_t launch, const tape::Graph* padded) {
  if (tape::diagnostics::explains()) {
    const bool is_ahead =
        padded != nullptr && std::ranges::count(compiled_, graph.key(), &tape::Graph::key) > 0;
    tape::diagnostics::post(Topic::kExplanation,
                            (is_ahead ? fmt::format("compiling an earlier graph of {} operators again, for "
                                                    "the other sizes that it will come with",
                                                    graph.ops.size())
                                      : explain(graph)) +
                                (padded != nullptr ? describe_buckets(graph, *padded) : ""));
    compiled_.push_back(graph);
    if (compiled_.size() > kGraphsRemembered) compiled_.pop_front();
    return;
  }
  static std::atomic<bool> has_warned = false;
  launches_.push_back(launch);
  while (launches_.front() <= launch - kLaunchesWatched) launches_.pop_front();
  if (launches_.size() < kTooManyCompiles || has_warned.exchange(true)) return;
  tape::diagnostics::post(
      Topic::kWarning,
      fmt::format("This run keeps compiling: {} new XLA programs in its last {} launches. Set "
                  "PT_XLA_DEBUG=1 to see the line behind each, and what changed.",
                  launches_.size(), launch - launches_.front() + 1));
}

std::string Explainer::explain(const tape::Graph& graph) const {
  const std::string size = fmt::format("a graph of {} operators, {} inputs and {} results", graph.ops.size(),
                                       graph.inputs.size(), graph.outputs.size());
  const auto latest_first = std::views::reverse(compiled_);
  const auto nearest = std::ranges::max_element(
      latest_first, {}, [&](const tape::Graph& other) { return likeness(other, graph); });
  if (nearest == latest_first.end()) return "compiling " + size;
  return fmt::format("compiling {}\n  first difference from the nearest earlier graph: {}", size,
                     first_difference(*nearest, graph));
}

}  // namespace lazuli::compile
