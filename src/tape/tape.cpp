#include "tape/tape.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <ranges>
#include <utility>

#include "base/free_list.h"
#include "base/process.h"
#include "base/settings.h"
#include "tape/trace.h"

namespace lazuli::tape {
namespace {

std::atomic<int64_t> next_position = 0;

std::optional<Hasher> recipe_of(const Op& op, std::span<const DatumRef> operands,
                                std::span<const int64_t> scalars) {
  Hasher hasher;
  for (const DatumRef& operand : operands) {
    if (!operand->recipe || !operand->pending()) return std::nullopt;
    hasher.add(*operand->recipe);
  }
  return hasher.add(op.fingerprint).add(scalars);
}

std::shared_ptr<const Error> loss_among(std::span<const DatumRef> operands) {
  const auto lost =
      std::ranges::find_if(operands, [](const DatumRef& operand) { return bool(operand->loss); });
  return lost == operands.end() ? nullptr : (*lost)->loss;
}

// That of an operand, if the op runs on each device's own part.
const hlo::Sharding* manual_sharding(const Op& op, std::span<const DatumRef> operands) {
  for (const DatumRef& operand : operands) {
    if (operand->sharding && operand->sharding->is_manual() && op.role != Op::Role::kSharding &&
        !op.passes_values_on()) [[unlikely]] {
      return operand->sharding.get();
    }
  }
  return nullptr;
}

}  // namespace

int64_t Tape::position() { return next_position; }

std::span<const DatumRef> Tape::append(OpRef op, std::span<DatumRef> operands,
                                       std::span<const int64_t> scalars) {
  // Traced code takes new keys each time that it runs.
  const bool is_symbolic = std::ranges::any_of(operands, &Datum::is_symbolic) ||
                           (!op->seeds.empty() && Trace::current() != nullptr);
  may_have_symbolic_ |= is_symbolic;
  std::optional<Hasher> recipe = is_symbolic ? std::nullopt : recipe_of(*op, operands, scalars);
  const hlo::Sharding* const manual = manual_sharding(*op, operands);
  const auto loss = loss_among(operands);
  const Record& record = records_.emplace_back(
      Record{std::move(op), operands_.size(), results_.size(), scalars_.size(),
             next_position.fetch_add(1, std::memory_order_relaxed), process::thread_number(), origin});
  std::ranges::move(operands, std::back_inserter(operands_));
  scalars_.insert(scalars_.end(), scalars.begin(), scalars.end());
  for (size_t i = 0; i < record.op->result_types.size(); ++i) {
    Datum& result = *results_.emplace_back(std::allocate_shared<Datum>(FromFreeList<Datum>()));
    result.is_symbolic = is_symbolic;
    result.loss = loss;
    if (manual != nullptr)
      result.sharding =
          hlo::Sharding::manual(record.op->result_types[i].rank(), std::ssize(manual->devices()));
    if (recipe) result.recipe = recipe->add(i).finish();
  }
  for (const size_t i : record.op->offloaded_results) results(record)[i]->is_offloaded = true;
  return results(record);
}

void Tape::spread_losses() {
  for (const Record& record : records_) {
    const auto loss = record.op ? loss_among(operands(record)) : nullptr;
    if (!loss) continue;
    for (const DatumRef& result : results(record)) result->loss = loss;
  }
}

void Tape::prune() {
  spread_losses();
  bool dropped = false;
  // Backwards, because dropping a record lets go of its operands.
  for (Record& record : std::views::reverse(records_)) {
    const auto is_wanted = [](const DatumRef& result) { return result.use_count() > 1 && !result->loss; };
    if (std::ranges::any_of(results(record), is_wanted)) continue;
    drop(record);
    dropped = true;
  }
  if (!dropped) return;
  *this = take(0, records_.size());
}

bool Tape::has_runnable() const {
  return std::ranges::any_of(records_, [this](const Record& record) { return !is_symbolic(record); });
}

Tape Tape::take_runnable() {
  if (!may_have_symbolic_) return std::exchange(*this, with_as_much_room());
  Tape runnable, kept;
  for (Record& record : records_) move_to(is_symbolic(record) ? kept : runnable, record);
  *this = std::move(kept);
  return runnable;
}

Tape Tape::take(size_t first, size_t end) {
  Tape taken = end - first == records_.size() ? with_as_much_room() : Tape();
  for (Record& record : std::span(records_).subspan(first, end - first)) {
    if (record.op) move_to(taken, record);
  }
  return taken;
}

void Tape::release(size_t index) {
  Record& record = records_[index];
  std::ranges::fill(std::span(results_).subspan(record.first_result, record.op->result_types.size()),
                    nullptr);
  drop(record);
}

void Tape::substitute(std::span<const Substitute> substitutes) {
  std::vector<int64_t> all;
  for (size_t i = 0; i < records_.size(); ++i) {
    const size_t first = all.size();
    if (!substitutes.empty() && substitutes.front().index == i) {
      records_[i].op = substitutes.front().op;
      all.push_back(substitutes.front().scalar);
      substitutes = substitutes.subspan(1);
    } else {
      std::ranges::copy(scalars(records_[i]), std::back_inserter(all));
    }
    records_[i].first_scalar = first;
  }
  scalars_ = std::move(all);
}

std::vector<Tape> Tape::split() && {
  std::vector<Tape> pieces;
  const std::vector<size_t> cuts = find_cuts();
  if (cuts.empty()) {
    pieces.push_back(std::move(*this));
    return pieces;
  }
  pieces.resize(cuts.size() + 1);
  size_t piece = 0;
  for (size_t i = 0; i < records_.size(); ++i) {
    if (piece < cuts.size() && i == cuts[piece]) ++piece;
    move_to(pieces[piece], records_[i]);
  }
  return pieces;
}

std::vector<size_t> Tape::find_cuts() const {
  static const size_t limit = settings::integer("LAZULI_MAX_PROGRAM_OPS");
  std::vector<size_t> cuts;
  if (records_.size() <= limit) return cuts;
  // So long a tape is usually a loop. This length has many divisors, so the pieces tend to be one program.
  const size_t length = std::min<size_t>(limit, 10080);
  for (size_t cut = length; cut < records_.size(); cut += length) cuts.push_back(cut);
  return cuts;
}

Tape Tape::with_as_much_room() const {
  Tape other;
  other.records_.reserve(records_.size());
  other.operands_.reserve(operands_.size());
  other.results_.reserve(results_.size());
  other.scalars_.reserve(scalars_.size());
  return other;
}

void Tape::move_to(Tape& other, Record& record) {
  const auto move_span = [](auto& from, size_t first, size_t count, auto& to) {
    const size_t position = to.size();
    std::ranges::move(std::span(from).subspan(first, count), std::back_inserter(to));
    return position;
  };
  const Op& op = *record.op;
  other.may_have_symbolic_ |= is_symbolic(record);
  other.records_.push_back(
      {std::move(record.op),
       move_span(operands_, record.first_operand, op.operand_types.size(), other.operands_),
       move_span(results_, record.first_result, op.result_types.size(), other.results_),
       move_span(scalars_, record.first_scalar, op.scalar_count, other.scalars_), record.position,
       record.thread, std::move(record.origin)});
}

void Tape::drop(Record& record) {
  std::ranges::fill(std::span(operands_).subspan(record.first_operand, record.op->operand_types.size()),
                    nullptr);
  record.op.reset();
}

}  // namespace lazuli::tape
