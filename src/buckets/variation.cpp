#include "buckets/variation.h"

#include <algorithm>
#include <bit>

namespace lazuli::buckets {

using hlo::Dims;

namespace {

// Sizes that differ by no more, such as those of tokens and of their shifted labels, share a bucket.
constexpr int64_t kSmallOffset = 8;

// Padding that is there already is kept even in a smaller bucket, if moving it would take long.
constexpr int64_t kMostBytesMoved = int64_t{64} << 20;

bool are_near(int64_t x, int64_t y) {
  return std::min(x, y) > 1 && (std::abs(x - y) <= 1 || 3 * std::min(x, y) > 2 * std::max(x, y));
}

Dims shifted(Dims axes, int64_t first) {
  for (int64_t& axis : axes) axis += first;
  return axes;
}

}  // namespace

Variation::Variation(const tape::Graph& graph, std::span<const Watched> ops, std::span<const Hint> hints,
                     bool pads_all)
    : graph_(graph), ops_(ops), hints_(hints), result_types_(graph.result_types()) {
  join_axes();
  take_evidence(pads_all);
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (size_t i = 0; i < ops_.size(); ++i) {
      if (!ops_[i].sketch || ops_[i].experience->is_confirmed) continue;
      for (const Sketch::Link& link : ops_[i].sketch->links) has_changed |= guess_along(link, first_axes_[i]);
    }
  }
  for_each_value([&](size_t op, int32_t value, hlo::Value /*in_sketch*/) {
    const auto axes = ops_[op].sketch ? value_axes_.end() : value_axes_.find(value);
    needs_more_sketches_ |= axes != value_axes_.end() &&
                            std::ranges::any_of(axes->second, [&](int64_t axis) { return is_varying(axis); });
  });
  for (size_t i = 0; i < ops_.size() && !needs_more_sketches_; ++i) {
    if (!ops_[i].sketch) continue;
    for (int64_t axis = 0; axis < std::ssize(ops_[i].sketch->sizes); ++axis) {
      if (is_varying(first_axes_[i] + axis)) ops_[i].experience->varies[axis] = true;
    }
    guess_numbers(i, pads_all);
  }
}

// The operands and results of each op, with their values in its sketch if it has one.
template <typename Visit>
void Variation::for_each_value(Visit visit) const {
  auto next_operand = graph_.operands.begin();
  int32_t next_result = 0;
  for (size_t i = 0; i < ops_.size(); ++i) {
    const Sketch* const sketch = ops_[i].sketch.get();
    for (size_t j = 0; j < graph_.ops[i]->operand_types.size(); ++j)
      visit(i, *next_operand++, sketch != nullptr ? sketch->operands[j] : hlo::Value());
    for (size_t j = 0; j < graph_.ops[i]->result_types.size(); ++j)
      visit(i, next_result++, sketch != nullptr ? sketch->results[j] : hlo::Value());
  }
}

Dims& Variation::axes_of(int32_t value) {
  const auto [entry, is_new] = value_axes_.try_emplace(value);
  for (const int64_t size : !is_new     ? Dims{}
                            : value < 0 ? graph_.inputs[~value].type.dims
                                        : result_types_[value]->dims)
    entry->second.push_back(factoring_.add(size));
  return entry->second;
}

// Reshapes come last, so that an op's operand is sure to have the form of the result that it is.
void Variation::join_axes() {
  for (const Watched& op : ops_) {
    first_axes_.push_back(static_cast<int64_t>(factoring_.count()));
    for (const int64_t size : op.sketch ? op.sketch->sizes : Dims{}) factoring_.add(size);
  }
  for_each_value([&](size_t op, int32_t value, hlo::Value in_sketch) {
    if (!in_sketch.defined()) return;
    const auto own = ops_[op].sketch->axes_of(in_sketch);
    const Dims& axes = axes_of(value);
    for (size_t i = 0; i < axes.size(); ++i) factoring_.equate({axes[i]}, {first_axes_[op] + own[i]});
  });
  for (size_t i = 0; i < ops_.size(); ++i) {
    if (!ops_[i].sketch) continue;
    for (const auto& [from, to] : ops_[i].sketch->reshapes)
      factoring_.equate(shifted(from, first_axes_[i]), shifted(to, first_axes_[i]));
  }
  for (const Hint& hint : hints_) {
    const Dims& axes = axes_of(hint.value);
    for (size_t i = 0; hint.padding && i < axes.size(); ++i) {
      const tape::Form& form = (*hint.padding)[i];
      if (!varies(form)) continue;
      Dims factors;
      for (const tape::Factor& factor : form) {
        factors.push_back(factoring_.add(factor.size));
        if (factor.varies) stored_.emplace_back(factors.back(), factor);
      }
      factoring_.equate({axes[i]}, factors);
    }
  }
  traits_.resize(factoring_.count());
}

void Variation::take_evidence(bool pads_all) {
  Dims varying;
  for (size_t i = 0; i < ops_.size(); ++i) {
    if (!ops_[i].sketch) continue;
    for (int64_t axis = 0; axis < std::ssize(ops_[i].sketch->sizes); ++axis) {
      if (ops_[i].experience->varies[axis]) {
        varying.push_back(first_axes_[i] + axis);
      } else if (ops_[i].experience->is_confirmed) {
        for (const int64_t factor : factoring_.factors_of(first_axes_[i] + axis))
          traits_[factor].is_fixed = true;
      }
    }
    for (const int64_t axis : ops_[i].sketch->whole_axes) {
      for (const int64_t factor : factoring_.factors_of(first_axes_[i] + axis))
        traits_[factor].is_whole = true;
    }
  }
  if (pads_all) {
    for (Traits& traits : traits_) traits.varies = !traits.is_whole;
    return;
  }
  for (const Hint& hint : hints_) {
    if (hint.buckets) varying.push_back(axes_of(hint.value).at(hint.buckets->axis));
  }
  for (const auto& [axis, factor] : stored_) varying.push_back(axis);
  // A product is explained by a factor that is known to vary by itself.
  std::ranges::stable_partition(varying,
                                [&](int64_t axis) { return factoring_.factors_of(axis).size() == 1; });
  for (const int64_t axis : varying) make_vary(axis);
}

bool Variation::is_varying(int64_t axis) {
  return std::ranges::any_of(factoring_.factors_of(axis),
                             [&](int64_t factor) { return traits_[factor].varies; });
}

// Returns whether that is news.
bool Variation::make_vary(int64_t axis) {
  const Dims factors = factoring_.factors_of(axis);
  if (factors.empty() || is_varying(axis)) return false;
  const auto open = std::ranges::find_if(factors, [&](int64_t factor) { return !traits_[factor].is_fixed; });
  traits_[open == factors.end() ? factors.front() : *open].varies = true;
  return true;
}

bool Variation::guess_along(const Sketch::Link& link, int64_t first) {
  const int64_t from = first + link.from, to = first + link.to;
  const int64_t from_size = factoring_.size_of(from), to_size = factoring_.size_of(to);
  const bool is_most_of_it = are_near(from_size * link.times / link.over, to_size);
  const auto guess = [&](int64_t axis) {
    const auto is_open = [&](int64_t factor) { return !traits_[factor].is_fixed; };
    return std::ranges::any_of(factoring_.factors_of(axis), is_open) && make_vary(axis);
  };
  if (is_varying(from)) return (is_most_of_it || link.by != Sketch::Link::By::kSlice) && guess(to);
  // The first rows of a table say nothing about the table.
  const bool may_be_table = link.by == Sketch::Link::By::kSlice && from_size - to_size > 1;
  return is_varying(to) && is_most_of_it && !may_be_table && guess(from);
}

// Before a second graph has come: a start that is late in a varying axis, and a constant that is such a size,
// or a product of sizes with one.
void Variation::guess_numbers(size_t op, bool pads_all) {
  const Sketch& sketch = *ops_[op].sketch;
  Experience& experience = *ops_[op].experience;
  if (experience.is_confirmed && !pads_all) return;
  Dims counts;
  for (const hlo::Value operand : pads_all ? hlo::Values{} : sketch.operands) {
    const auto axes = sketch.axes_of(operand);
    for (size_t first = 0; first < axes.size(); ++first) {
      int64_t count = 1;
      bool has_varying = false;
      for (const int64_t axis : axes.subspan(first)) {
        count *= sketch.sizes[axis];
        has_varying |= experience.varies[axis];
        if (has_varying)
          counts.insert(counts.end(), {count, std::bit_cast<int64_t>(static_cast<double>(count))});
      }
    }
  }
  for (size_t i = 0; i < sketch.numbers.size(); ++i) {
    const auto [word, axis] = sketch.numbers[i];
    const bool is_late = axis >= 0 && experience.varies[axis] && 2 * word >= sketch.sizes[axis];
    if (axis < 0 ? std::ranges::count(counts, word) > 0 : is_late || (pads_all && word % 2 != 0))
      experience.varies[sketch.sizes.size() + i] = true;
  }
}

std::vector<Variation::Bond> Variation::bonds() {
  // The one that varies, or -1; and the product of the others.
  const auto take_apart = [&](int64_t axis) {
    Dims factors = factoring_.factors_of(axis);
    std::erase_if(factors, [&](int64_t factor) { return !traits_[factor].varies; });
    return factors.size() == 1
               ? std::pair(factors[0], factoring_.size_of(axis) / factoring_.size_of(factors[0]))
               : std::pair<int64_t, int64_t>(-1, 0);
  };
  std::vector<Bond> all;
  for (size_t i = 0; i < ops_.size(); ++i) {
    if (!ops_[i].sketch) continue;
    for (const Sketch::Link& link : ops_[i].sketch->links) {
      const auto [from, from_rest] = take_apart(first_axes_[i] + link.from);
      const auto [to, to_rest] = take_apart(first_axes_[i] + link.to);
      if (from >= 0 && to >= 0 && from_rest == to_rest &&
          are_near(factoring_.size_of(from) * link.times / link.over, factoring_.size_of(to)))
        all.push_back({from, to, link.times, link.over});
    }
  }
  return all;
}

// Factors whose sizes are near form a group with one bucket, so that a cache that grows by a step comes out
// of a program as it must go into the next.
void Variation::choose_capacities(Ladder ladder) {
  struct Group {
    int64_t base = 0;  // The largest size among the program's inputs and outputs.
    int64_t stored = 0;
    const tape::Buckets* given = nullptr;
    int64_t bucket = 0;
  };
  const std::vector<Bond> all = bonds();
  Dims leaders = hlo::range(0, std::ssize(traits_));
  const auto leader_of = [&](int64_t factor) {
    while (leaders[factor] != factor) factor = leaders[factor] = leaders[leaders[factor]];
    return factor;
  };
  for (const Bond& bond : all) {
    if (bond.times == bond.over) leaders[leader_of(bond.to)] = leader_of(bond.from);
  }
  std::unordered_map<int64_t, Group> groups;
  const auto for_varying = [&](int64_t axis, auto note) {
    for (const int64_t factor : factoring_.factors_of(axis)) {
      if (traits_[factor].varies) note(groups[leader_of(factor)], factoring_.size_of(factor));
    }
  };
  const auto note_boundary = [&](int32_t value) {
    const auto axes = value_axes_.find(value);
    for (const int64_t axis : axes == value_axes_.end() ? Dims{} : axes->second)
      for_varying(axis, [](Group& group, int64_t size) { group.base = std::max(group.base, size); });
  };
  for (int32_t i = 0; i < std::ssize(graph_.inputs); ++i) note_boundary(~i);
  for (const tape::Graph::Output& output : graph_.outputs) note_boundary(output.value);
  int64_t stored_bytes = 0;
  for (const Hint& hint : hints_) {
    if (hint.padding && hint.value < 0) stored_bytes += graph_.inputs[~hint.value].type.bytes();
    if (!hint.buckets) continue;
    const int64_t axis = axes_of(hint.value)[hint.buckets->axis];
    for_varying(axis, [&](Group& group, int64_t size) {
      if (size == factoring_.size_of(axis)) group.given = &*hint.buckets;
      group.base = std::max(group.base, size);
    });
  }
  for (const auto& [axis, factor] : stored_) {
    for_varying(axis, [&factor = factor](Group& group, int64_t size) {
      if (size == factor.size) group.stored = std::max(group.stored, factor.capacity);
    });
  }

  for (auto& [leader, group] : groups) {
    group.bucket = bucket_for(group.base, ladder, group.given);
    const bool is_kept = group.stored >= group.bucket || stored_bytes > kMostBytesMoved;
    if (group.given == nullptr && group.stored >= group.base && is_kept) group.bucket = group.stored;
  }
  const auto capacity_of = [&](int64_t factor) {
    const int64_t size = factoring_.size_of(factor);
    Group& group = groups[leader_of(factor)];
    if (group.base == 0) group = {.base = size, .bucket = bucket_for(size, ladder, nullptr)};
    if (size <= group.base) return group.bucket;
    return size <= group.base + kSmallOffset ? group.bucket + kSmallOffset
                                             : bucket_for(size, ladder, nullptr);
  };
  for (const Bond& bond : all) {
    const int64_t from = capacity_of(bond.from), size = factoring_.size_of(bond.to);
    const int64_t scaled = (from * bond.times + bond.over - 1) / bond.over;
    if (Group& group = groups[leader_of(bond.to)]; group.base == 0 && scaled >= size)
      group = {.base = size, .bucket = scaled};
  }
  for (int64_t axis = 0; axis < std::ssize(traits_); ++axis) {
    if (traits_[axis].varies && factoring_.factors_of(axis) == Dims{axis})
      traits_[axis].capacity = capacity_of(axis);
  }
}

tape::Form Variation::form_of(int64_t axis) {
  if (factoring_.size_of(axis) == 0) return tape::fixed_form(0);
  tape::Form form;
  for (const int64_t factor : factoring_.factors_of(axis)) {
    const int64_t size = factoring_.size_of(factor);
    append(form, {size, traits_[factor].varies ? traits_[factor].capacity : size, traits_[factor].varies});
  }
  return form;
}

std::vector<tape::Form> Variation::forms_in(size_t op) {
  std::vector<tape::Form> forms(ops_[op].sketch->sizes.size());
  for (int64_t axis = 0; axis < std::ssize(forms); ++axis) forms[axis] = form_of(first_axes_[op] + axis);
  return forms;
}

tape::Padding Variation::padding_of(int32_t value) {
  const auto axes = value_axes_.find(value);
  tape::Padding padding;
  for (const int64_t axis : axes == value_axes_.end() ? Dims{} : axes->second)
    padding.push_back(form_of(axis));
  return std::ranges::any_of(padding, tape::varies) ? padding : tape::Padding{};
}

}  // namespace lazuli::buckets
