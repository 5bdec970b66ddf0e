#include "buckets/family.h"

#include <algorithm>
#include <unordered_set>

#include "buckets/padded_op.h"
#include "buckets/work.h"
#include "hlo/module.h"

namespace lazuli::buckets {

using tape::Graph;

namespace {

// The coarse ladder spares compiles, and is taken where it costs little in all, or little beside the rest.
constexpr double kFreeBytes = 256 << 20, kMostSlowdown = 1.5;

bool has_any(const std::vector<bool>& flags) { return std::ranges::count(flags, true) > 0; }

Work padded_work(const Graph& graph, std::span<const Watched> ops, Variation& variation) {
  Work work;
  for (size_t i = 0; i < ops.size(); ++i)
    ops[i].sketch ? work.add(*ops[i].sketch, variation.forms_in(i)) : work.add(*graph.ops[i]);
  return work;
}

void add_form(Hasher& hasher, const Form& form) {
  hasher.add(form.size());
  for (const tape::Factor& factor : form) hasher.add(factor.size).add(factor.varies ? factor.capacity : -1);
}

Hash key_of_variant(const Sketch& sketch, const Variant& variant) {
  Hasher hasher;
  hasher.add(sketch.op->fingerprint);
  for (const Form& form : variant.forms) add_form(hasher, form);
  for (const bool is_scalar : variant.is_scalar) hasher.add(static_cast<uint64_t>(is_scalar));
  return hasher.finish();
}

// Returns whether any was.
bool pad_ops(PaddedGraph& padded, std::span<const Watched> ops, Variation& variation) {
  std::unordered_map<Hash, std::shared_ptr<const PaddedOp>, HashOfHash> made;
  for (size_t i = 0; i < ops.size(); ++i) {
    if (!ops[i].sketch) continue;
    const std::vector<bool>& varies = ops[i].experience->varies;
    Variant variant{variation.forms_in(i), {varies.begin() + std::ssize(ops[i].sketch->sizes), varies.end()}};
    if (std::ranges::none_of(variant.forms, tape::varies) && !has_any(variant.is_scalar)) continue;
    auto& op = made[key_of_variant(*ops[i].sketch, variant)];
    if (!op) op = std::make_shared<const PaddedOp>(ops[i].sketch, std::move(variant));
    if (op->keeps_true_shape) padded.ops_at_true_shape.push_back(i);
    padded.graph.ops[i] = op;
  }
  return !made.empty();
}

Hash fingerprint_without_padding(const std::shared_ptr<const Sketch>& sketch) {
  Variant variant{.is_scalar = std::vector<bool>(sketch->numbers.size())};
  for (const int64_t size : sketch->sizes) variant.forms.push_back(tape::fixed_form(size));
  return PaddedOp(sketch, std::move(variant)).fingerprint;
}

// Padding changes which types are equal. A cache that grows also gives its memory to its successor.
void choose_donations(Graph& graph, const std::vector<bool>& is_free) {
  const auto types = graph.result_types();
  std::vector<int32_t> first_operands;  // Of each result's op.
  for (auto operand = graph.operands.begin(); const tape::OpRef& op : graph.ops) {
    first_operands.insert(first_operands.end(), op->result_types.size(), op->name == "cat" ? *operand : 0);
    operand += std::ssize(op->operand_types);
  }
  const auto fits = [&](const Graph::Input& input, const Graph::Output& output) {
    return input.type == *types[output.value] && input.is_offloaded == output.is_offloaded &&
           (graph.partitions == 1 || (output.sharding && key_of(input.sharding) == key_of(output.sharding)));
  };
  std::vector<bool> is_served(graph.outputs.size());
  for (Graph::Input& input : graph.inputs) {
    if (input.donation >= 0 && fits(input, graph.outputs[input.donation])) {
      is_served[input.donation] = true;
    } else {
      input.donation = Graph::kKept;
    }
  }
  std::unordered_set<Hash, HashOfHash> unserved;
  const auto room_for = [](const hlo::Type& type, bool is_offloaded) {
    Hasher hasher;
    return tape::add_type(hasher, type).add(static_cast<uint64_t>(is_offloaded)).finish();
  };
  for (int32_t i = 0; i < std::ssize(graph.outputs); ++i) {
    if (is_served[i]) continue;
    const Graph::Output& output = graph.outputs[i];
    const int32_t first = ~first_operands[output.value];
    if (first >= 0 && is_free[first] && graph.inputs[first].donation == Graph::kKept &&
        fits(graph.inputs[first], output)) {
      graph.inputs[first].donation = i;
    } else {
      unserved.insert(room_for(*types[output.value], output.is_offloaded));
    }
  }
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    Graph::Input& input = graph.inputs[i];
    if (is_free[i] && input.donation == Graph::kKept &&
        unserved.contains(room_for(input.type, input.is_offloaded)))
      input.donation = Graph::kDonatedToAnyOutput;
  }
}

void pad_boundary(PaddedGraph& padded, Variation& variation) {
  const auto padding_of = [&](int32_t value, bool is_offloaded) {
    Padding padding = variation.padding_of(value);
    // A copy with other padding would be made in the device's memory.
    require(padding.empty() || !is_offloaded,
            "a tensor whose size varies stays offloaded between two programs");
    return padding;
  };
  for (int32_t i = 0; i < std::ssize(padded.graph.inputs); ++i) {
    const Padding padding = padding_of(~i, padded.graph.inputs[i].is_offloaded);
    if (!padding.empty()) padded.varying_inputs.push_back({~i, std::make_shared<const Padding>(padding)});
    padded.inputs.push_back(tape::unless_empty(padding));
    padded.graph.inputs[i].type = padded_type(padded.graph.inputs[i].type, padded.inputs.back());
  }
  for (const Graph::Output& output : padded.graph.outputs)
    padded.outputs.push_back(tape::unless_empty(padding_of(output.value, output.is_offloaded)));
}

}  // namespace

// A model's layers have the same ops.
class Family::Sketches {
 public:
  explicit Sketches(const Graph& graph) : target_(graph.target), partitions_(graph.partitions) {
    // These are applied when the sketch is redrawn.
    target_.needs.barrier_on_slice_updates = target_.needs.small_parts_joined_in_groups = false;
    target_.needs.wrong_splits = {};
  }

  const std::shared_ptr<const Sketch>& of(const tape::OpRef& op) {
    auto& sketch = made_[op->fingerprint];
    if (!sketch) {
      const hlo::Module module(target_, partitions_);
      sketch = std::make_shared<const Sketch>(op);
    }
    return sketch;
  }

  bool lower_alike(const tape::OpRef& first, const tape::OpRef& second) {
    const auto text_of = [this](const tape::OpRef& op) {
      const auto [entry, is_new] = texts_.try_emplace(op->fingerprint);
      if (is_new) entry->second = fingerprint_without_padding(of(op));
      return entry->second;
    };
    return text_of(first) == text_of(second);
  }

 private:
  hlo::Target target_;
  int64_t partitions_;
  std::unordered_map<Hash, std::shared_ptr<const Sketch>, HashOfHash> made_;
  std::unordered_map<Hash, Hash, HashOfHash> texts_;
};

std::vector<int64_t> PaddedGraph::scalars(std::span<const int64_t> given) const {
  std::vector<int64_t> all;
  for (const tape::OpRef& op : graph.ops) {
    const auto* const padded = dynamic_cast<const PaddedOp*>(op.get());
    const size_t own = op->scalar_count - (padded != nullptr ? padded->sizes.size() : 0);
    std::ranges::copy(given.first(own), std::back_inserter(all));
    given = given.subspan(own);
    if (padded != nullptr) std::ranges::copy(padded->sizes, std::back_inserter(all));
  }
  return all;
}

Hash PaddedGraph::buckets() const {
  Hasher hasher;
  for (const hlo::Type* const type : graph.result_types()) hasher.add(type->dims);
  for (const Graph::Input& input : graph.inputs) hasher.add(input.type.dims).add(input.donation);
  return hasher.finish();
}

Hash Family::Request::key() const {
  Hasher hasher;
  for (const auto& [value, padding, given] : hints) {
    hasher.add(value);
    for (const Form& form : padding ? *padding : Padding{}) add_form(hasher, form);
    if (given) hasher.add(given->axis).add(given->sizes).add(given->largest);
  }
  for (const bool each : is_free) hasher.add(static_cast<uint64_t>(each));
  return hasher.add(static_cast<uint64_t>(pads_all)).finish();
}

Hash Family::key_of(const Graph& graph) {
  Hasher hasher;
  for (const tape::OpRef& op : graph.ops) {
    hasher.add(op->name).add(op->operand_types.size());
    for (const hlo::Type& type : op->result_types)
      hasher.add(static_cast<uint64_t>(type.dtype)).add(type.rank());
  }
  for (const int32_t number : graph.operands) hasher.add(number);
  for (const Graph::Input& input : graph.inputs)
    hasher.add(static_cast<uint64_t>(input.type.dtype)).add(input.type.rank());
  for (const Graph::Output& output : graph.outputs) hasher.add(output.value);
  return hasher.finish();
}

bool Family::is_mostly_fixed(const Graph& graph) const {
  size_t changed = 0;
  for (size_t i = 0; i < first_ops_.size(); ++i)
    changed += graph.ops[i]->fingerprint != first_ops_[i]->fingerprint ? 1 : 0;
  return 3 * changed < first_ops_.size();
}

Watched Family::watch(size_t position, const tape::OpRef& op, const Hash& key, Sketches& sketches) {
  const auto [entry, is_new] = experience_.try_emplace(position);
  const auto observe = [&, &known = entry->second](const Sketch& sketch, const Hash& graph_key) {
    hlo::Dims seen = sketch.sizes;
    for (const Sketch::Number& number : sketch.numbers) seen.push_back(number.word);
    Experience& experience =
        known.try_emplace(sketch.structure, Experience{graph_key, seen, std::vector<bool>(seen.size())})
            .first->second;
    experience.is_confirmed |= graph_key != experience.first_graph;
    for (size_t i = 0; i < seen.size(); ++i) {
      if (seen[i] != experience.first[i]) experience.varies[i] = true;
    }
    return &experience;
  };
  if (is_new) observe(*sketches.of(first_ops_[position]), first_key_);
  return {sketches.of(op), observe(*sketches.of(op), key)};
}

std::optional<PaddedGraph> Family::pad(const Graph& graph, const Hash& key, const Request& request) {
  const hlo::PrecisionScope precision(graph.precision);
  Sketches sketches(graph);
  std::vector<Watched> ops(graph.ops.size());
  std::optional<Variation> variation;
  for (bool watches_all = request.pads_all; !variation || variation->needs_more_sketches();
       watches_all = true) {
    for (size_t i = 0; i < ops.size(); ++i) {
      if (watches_all || experience_.contains(i) || graph.ops[i]->fingerprint != first_ops_[i]->fingerprint)
        ops[i] = watch(i, graph.ops[i], key, sketches);
    }
    variation.emplace(graph, ops, request.hints, request.pads_all);
  }

  variation->choose_capacities(request.pads_all ? Ladder::kForced : Ladder::kCoarse);
  Work work = padded_work(graph, ops, *variation);
  const double true_cost = work.true_cost(request.flops_per_byte);
  if (!request.pads_all &&
      work.cost(request.flops_per_byte) > std::max(true_cost + kFreeBytes, true_cost * kMostSlowdown)) {
    variation->choose_capacities(Ladder::kFine);
    work = padded_work(graph, ops, *variation);
  }

  PaddedGraph padded{.graph = graph, .flops = work.flops, .true_flops = work.true_flops};
  const hlo::Module module(graph.target);
  const bool is_padded = pad_ops(padded, ops, *variation);
  for (size_t i = 0; i < ops.size() && is_padded; ++i) {
    // Such as one that differs only in the stride of a dimension of size 1.
    tape::OpRef& op = padded.graph.ops[i];
    if (op == graph.ops[i] && op->fingerprint != first_ops_[i]->fingerprint &&
        sketches.lower_alike(op, first_ops_[i]))
      op = first_ops_[i];
  }
  std::erase_if(experience_, [](const auto& entry) {
    return std::ranges::none_of(entry.second, [](const auto& each) { return has_any(each.second.varies); }) &&
           entry.second.size() == 1;
  });
  if (!is_padded) return std::nullopt;
  pad_boundary(padded, *variation);
  choose_donations(padded.graph, request.is_free);
  return padded;
}

}  // namespace lazuli::buckets
