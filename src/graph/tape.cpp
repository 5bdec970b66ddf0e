#include "graph/tape.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

#include "base/settings.h"

namespace lazuli::graph {
namespace {

std::optional<Hasher> recipe_of(const Op& op, std::span<const DatumRef> operands,
                                std::span<const int64_t> scalars) {
  Hasher hasher;
  for (const DatumRef& operand : operands) {
    if (!operand->recipe || !operand->pending()) return std::nullopt;
    hasher.add(*operand->recipe);
  }
  return hasher.add(op.fingerprint).add(scalars);
}

}  // namespace

std::span<const DatumRef> Tape::append(std::shared_ptr<const Op> op, std::span<DatumRef> operands,
                                       std::span<const int64_t> scalars) {
  std::optional<Hasher> recipe = recipe_of(*op, operands, scalars);
  const Record& record =
      records_.emplace_back(Record{std::move(op), operands_.size(), results_.size(), scalars_.size()});
  std::ranges::move(operands, std::back_inserter(operands_));
  scalars_.insert(scalars_.end(), scalars.begin(), scalars.end());
  for (size_t i = 0; i < record.op->result_types.size(); ++i) {
    results_.push_back(std::make_shared<Datum>());
    if (recipe) results_.back()->recipe = recipe->add(i).finish();
  }
  return results(record);
}

void Tape::prune() {
  bool dropped = false;
  for (Record& record : records_) {
    const auto needed = operands(record);
    const auto lost =
        std::ranges::find_if(needed, [](const DatumRef& operand) { return bool(operand->loss); });
    if (lost != needed.end()) {
      for (const DatumRef& result : results(record)) result->loss = (*lost)->loss;
    }
  }
  // Backwards, because dropping a record lets go of its operands.
  for (Record& record : std::views::reverse(records_)) {
    const auto is_wanted = [](const DatumRef& result) { return result.use_count() > 1 && !result->loss; };
    if (std::ranges::any_of(results(record), is_wanted)) continue;
    drop(record);
    dropped = true;
  }
  if (!dropped) return;
  Tape kept;
  for (Record& record : records_) {
    if (record.op) move_to(kept, record);
  }
  *this = std::move(kept);
}

void Tape::lose(const std::function<bool(const Op&)>& failed, const std::shared_ptr<const Error>& loss) {
  for (const Record& record : records_) {
    if (!failed(*record.op)) continue;
    for (const DatumRef& result : results(record)) result->loss = loss;
  }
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
  static const size_t limit = settings::integer("LAZULI_MAX_PROGRAM_OPS", 32768, 1, 1 << 30);
  std::vector<size_t> cuts;
  if (records_.size() <= limit) return cuts;
  // So long a tape is usually a loop. This length has many divisors, so the pieces tend to be one program.
  const size_t length = std::min<size_t>(limit, 10080);
  for (size_t cut = length; cut < records_.size(); cut += length) cuts.push_back(cut);
  return cuts;
}

void Tape::move_to(Tape& other, Record& record) {
  const auto move_span = [](auto& from, size_t first, size_t count, auto& to) {
    const size_t position = to.size();
    std::ranges::move(std::span(from).subspan(first, count), std::back_inserter(to));
    return position;
  };
  const Op& op = *record.op;
  other.records_.push_back(
      {std::move(record.op),
       move_span(operands_, record.first_operand, op.operand_types.size(), other.operands_),
       move_span(results_, record.first_result, op.result_types.size(), other.results_),
       move_span(scalars_, record.first_scalar, op.scalar_count, other.scalars_)});
}

void Tape::drop(Record& record) {
  std::ranges::fill(std::span(operands_).subspan(record.first_operand, record.op->operand_types.size()),
                    nullptr);
  record.op.reset();
}

}  // namespace lazuli::graph
