// A step as one op, with the cells that it reads and writes. `_XLAC.pyi` says what these promise.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "aten/function.h"
#include "aten/values.h"
#include "tape/watch.h"

namespace lazuli::aten {

class CapturedStep {
 public:
  explicit CapturedStep(const Tensors& arguments);
  CapturedStep(const CapturedStep&) = delete;
  CapturedStep& operator=(const CapturedStep&) = delete;
  ~CapturedStep();

  void abandon();
  std::optional<std::string> finish(const Tensors& results);
  std::optional<std::string> difference_from(const CapturedStep& earlier) const;
  std::optional<Tensors> replay() const;

 private:
  using Recording = runtime::Device::Recording;
  using Contents = tape::Cell::Contents;

  // What a cell held, without the value.
  struct Form {
    explicit Form(const Contents& contents)
        : layout(contents.datum ? contents.layout : nullptr), narrowed(contents.narrowed) {}

    bool fits(const Contents& contents) const;

    std::shared_ptr<const tape::Layout> layout;
    std::optional<hlo::DType> narrowed;
  };

  // Cells that shared a value when the step was recorded are one operand, and must still share one.
  struct Read {
    std::shared_ptr<tape::CellLink> link;
    Form form;
    std::optional<size_t> operand;
  };

  // There is one for each of the op's results.
  struct Written {
    std::shared_ptr<tape::CellLink> link;  // Null for a returned tensor, which is new each time.
    Form form;
    bool is_new;  // Whether the step made the cell, as it does a gradient's.
  };

  struct Returned {
    std::optional<size_t> result;
    int64_t bytes;
    tape::Layout layout;
  };

  std::vector<tape::TypedDatum> find_writes(Recording& recording, const tape::Watch& watch,
                                            const Tensors& results);
  std::vector<tape::DatumRef> find_reads(const tape::Watch& watch,
                                         const std::vector<tape::TypedDatum>& inputs);
  std::vector<Contents> record(Recording& recording, std::vector<tape::DatumRef> operands,
                               std::span<const int64_t> scalars) const;
  std::optional<std::vector<tape::DatumRef>> current_operands(Recording& recording) const;

  runtime::Device& device_;
  const size_t argument_count_;
  const int64_t first_key_;
  std::unique_ptr<tape::Watch> watch_;

  Function function_;
  tape::OpRef op_;
  size_t key_count_ = 0;
  std::vector<tape::DatumRef> constants_;  // Of each operand, unless it is a cell's.
  std::vector<Read> reads_;
  std::vector<Written> writes_;
  std::vector<Returned> returned_;
  Hash cells_, numbers_;
};

}  // namespace lazuli::aten
