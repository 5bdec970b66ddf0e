#include "tape/function.h"

#include <algorithm>
#include <utility>

#include "hlo/elementwise.h"
#include "hlo/host_memory.h"
#include "hlo/loop.h"
#include "hlo/module.h"
#include "hlo/scalars.h"
#include "hlo/shape.h"
#include "tape/lowering.h"

namespace lazuli::tape {
namespace {

using hlo::DType;
using hlo::Type;
using hlo::Value;
using hlo::Values;
using Types = std::vector<Type>;

const Type kToken{DType::kInt32, {}};

template <typename T>
std::vector<T> part(const std::vector<T>& items, size_t first, size_t count = std::dynamic_extent) {
  const auto span = std::span(items).subspan(first, count);
  return {span.begin(), span.end()};
}

template <typename T>
std::vector<T> joined(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void check_types(std::string_view what, const Types& expected, const Types& given) {
  require(expected.size() == given.size(), ErrorKind::kValue, "{}: expected {} tensors, but got {}", what,
          expected.size(), given.size());
  for (size_t i = 0; i < given.size(); ++i) {
    require(expected[i] == given[i], ErrorKind::kValue, "{}: expected tensor {} to be {} {}, but it is {} {}",
            what, i, expected[i].dtype, expected[i].dims, given[i].dtype, given[i].dims);
  }
}

// Multiplying first keeps rounds (i, j) and (j, i) of nested loops apart.
Value for_round(const Function& function, Value scalars, Value round) {
  constexpr int64_t kMultiplier = 0x2545f4914f6cdd1d, kStride = 0x1e3779b97f4a7c15;
  if (function.seeds.empty()) return scalars;
  return change_scalars(scalars, function.seeds,
                        [&](Value seeds) { return seeds * kMultiplier + (round + 1) * kStride; });
}

// The arguments and results start with the token, if the function has an effect.
Values call(const Function& function, Values arguments, Value scalars) {
  arguments.push_back(scalars);
  // Manual values have other types than the traced ones.
  Hasher key;
  for (const Value argument : arguments) key.add(argument.dims());
  return hlo::Module::current().call(key.add(function.key).finish(), arguments, [&](const Values& given) {
    return lower_inline(function.graph, given, given.back());
  });
}

// A while loop that counts its rounds, and hands on the first fault of its body. Both functions get what is
// carried and then what is fixed.
Values loop(const Values& carried, const Values& fixed,
            const std::function<Value(Value, const Values&)>& goes_on,
            const std::function<Values(Value, const Values&)>& step) {
  std::vector<hlo::Fault> faults;
  const Values counters{hlo::constant(int64_t{0}, DType::kInt64), hlo::constant(int64_t{0}, DType::kInt32)};
  const Values last = while_loop(
      joined(joined(counters, carried), fixed),
      [&](const Values& state) { return goes_on(state[0], part(state, 2)); },
      [&](const Values& state) {
        const Values next = step(state[0], placed_as(part(state, 2), joined(carried, fixed)));
        faults = hlo::Builder::current().faults();
        const Value code = faults.empty() ? state[1] : select(state[1] == 0, fault_code(faults), state[1]);
        return joined(joined({state[0] + 1, code}, next), part(state, 2 + carried.size()));
      });
  adopt_faults(faults, last[1]);
  return placed_as(part(last, 2, carried.size()), carried);
}

std::vector<size_t> offloaded_results_of(const Function& function) {
  const auto own = std::span(function.graph.outputs).last(function.result_types.size());
  std::vector<size_t> positions;
  for (size_t i = 0; i < own.size(); ++i) {
    if (own[i].is_offloaded) positions.push_back(i);
  }
  return positions;
}

// On the tape the token comes last, and in here first, where a loop carries it with the rest.
class Calling : public Op {
 public:
  Values lower(const Values& operands, const Values& scalars) const final {
    Values arguments = operands;
    if (has_effect) std::ranges::rotate(arguments, arguments.end() - 1);
    Values results = run(arguments, scalars);
    if (has_effect) std::ranges::rotate(results, results.begin() + 1);
    return results;
  }

 protected:
  Calling(const char* label, std::initializer_list<const Function*> functions, Types operands, Types results,
          const hlo::Dims& details = {}) {
    name = label;
    role = Role::kCall;
    Hasher hasher;
    hasher.add(name).add(details);
    for (const Function* const function : functions) {
      hasher.add(function->key);
      for (const size_t seed : function->seeds) seeds.push_back(scalar_count + seed);
      scalar_count += function->scalars.size();
      has_effect |= function->has_effect;
    }
    fingerprint = hasher.finish();
    operand_types = joined(std::move(operands), Types(tokens(), kToken));
    result_types = joined(std::move(results), Types(tokens(), kToken));
  }

  size_t tokens() const { return has_effect ? 1 : 0; }

 private:
  virtual Values run(const Values& arguments, const Values& scalars) const = 0;
};

class Call final : public Calling {
 public:
  Call(const FunctionRef& function, bool is_inline)
      : Calling(is_inline ? "step" : "call", {function.get()}, function->argument_types,
                function->result_types),
        function_(function),
        is_inline_(is_inline) {
    takes_host_operands = true;
    offloaded_results = offloaded_results_of(*function);
  }

 private:
  Values run(const Values& arguments, const Values& scalars) const override {
    const Value packed = pack_scalars(scalars);
    return is_inline_ ? lower_inline(function_->graph, arguments, packed)
                      : call(*function_, arguments, packed);
  }

  FunctionRef function_;
  bool is_inline_;
};

class While final : public Calling {
 public:
  While(const FunctionRef& condition, const FunctionRef& body, const Types& operands)
      : Calling("while_loop", {condition.get(), body.get()}, operands, body->result_types),
        condition_(condition),
        body_(body) {}

 private:
  // The condition is tested at the end of each round, where its faults can be carried on.
  Values run(const Values& arguments, const Values& scalars) const override {
    const size_t own = body_->result_types.size(), carried = tokens() + own;
    const size_t tested = condition_->argument_types.size() - own, used = body_->argument_types.size() - own;
    const Values fixed =
        joined(part(arguments, carried), {pack_scalars(part(scalars, 0, condition_->scalars.size())),
                                          pack_scalars(part(scalars, condition_->scalars.size()))});
    const auto with_verdict = [&](const Values& values, const Values& rest, Value round) {
      const Values given = joined(part(values, tokens()), part(rest, 0, tested));
      return joined(
          values, {reshape(call(*condition_, given, for_round(*condition_, rest.end()[-2], round))[0], {})});
    };
    const Values last = loop(
        with_verdict(part(arguments, 0, carried), fixed, hlo::constant(int64_t{-1}, DType::kInt64)), fixed,
        [&](Value /*round*/, const Values& state) { return state[carried]; },
        [&](Value round, const Values& state) {
          const Values rest = part(state, carried + 1),
                       given = joined(part(state, 0, carried), part(rest, tested, used));
          return with_verdict(to_device(call(*body_, given, for_round(*body_, rest.back(), round))), rest,
                              round);
        });
    return part(last, 0, carried);
  }

  FunctionRef condition_, body_;
};

Types scanned_types(const Function& body, const ScanShape& shape) {
  Types types = body.result_types;
  for (Type& type : std::span(types).subspan(shape.carried)) type.dims = hlo::join({shape.length}, type.dims);
  return types;
}

class Scan final : public Calling {
 public:
  Scan(const FunctionRef& body, const ScanShape& shape, const Types& operands)
      : Calling("scan", {body.get()}, operands, scanned_types(*body, shape),
                {static_cast<int64_t>(shape.carried), static_cast<int64_t>(shape.sliced), shape.length,
                 shape.reverse ? 1 : 0, static_cast<int64_t>(shape.offloaded)}),
        body_(body),
        shape_(shape) {
    takes_host_operands = true;
    const std::vector<size_t> of_body = offloaded_results_of(*body);
    const Types& rows = body->result_types;
    for (size_t i = shape.carried; i < rows.size(); ++i) {
      // XLA does not move single numbers.
      const bool is_asked = i + shape.offloaded >= rows.size() || std::ranges::binary_search(of_body, i);
      if (is_asked && rows[i].numel() > 1) offloaded_results.push_back(i);
    }
  }

 private:
  static Values row_start(Value stack, Value index) {
    return joined({index}, Values(stack.rank() - 1, Value(0)));
  }

  // Only stacks stay on the host. Each round fetches or stores one row.
  Values run(const Values& given, const Values& scalars) const override {
    const size_t carried = tokens() + shape_.carried, changing = tokens() + body_->result_types.size();
    Values arguments = given;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (i < carried || i >= carried + shape_.sliced) arguments[i] = to_device(arguments[i]);
    }
    Values state = part(arguments, 0, carried);
    for (const Type& type : part(scanned_types(*body_, shape_), shape_.carried))
      state.push_back(hlo::full(0, type));
    if (shape_.length == 0) return state;
    for (const size_t i : offloaded_results)
      state[tokens() + i] = state[tokens() + i].on_host(hlo::target().has.host_memory);
    const auto step = [&](Value round, const Values& now) {
      const Value index = shape_.reverse ? shape_.length - 1 - round : round;
      Values rest = part(now, changing, now.size() - changing - 1);
      for (Value& stack : std::span(rest).first(shape_.sliced)) {
        const hlo::Dims row = part(stack.dims(), 1);
        const Value slice = dynamic_slice(stack, row_start(stack, index), hlo::join({1}, row));
        stack = reshape(to_device(slice.on_host(stack.is_on_host())), row);
      }
      Values next = call(*body_, joined(part(now, 0, carried), rest), for_round(*body_, now.back(), index));
      for (size_t i = 0; i < changing; ++i) {
        next[i] = now[i].is_on_host() ? to_host(next[i]) : to_device(next[i]);
        if (i >= carried)
          next[i] = dynamic_update_slice(now[i], unsqueeze(next[i], 0), row_start(now[i], index));
      }
      return next;
    };
    return loop(
        state, joined(part(arguments, carried), {pack_scalars(scalars)}),
        [&](Value round, const Values& /*state*/) { return round < shape_.length; }, step);
  }

  FunctionRef body_;
  ScanShape shape_;
};

}  // namespace

Function::Captured Function::capture(const Tape& tape, std::vector<TypedDatum> parameters,
                                     std::vector<TypedDatum> results, int64_t start, int64_t stop,
                                     int64_t resume, bool is_step) {
  auto function = std::make_shared<Function>();
  for (const TypedDatum& result : results) function->result_types.push_back(result.type);
  for (const Record& record : tape.records()) {
    if (record.position < start || record.position >= stop || !record.op->has_effect ||
        tape.is_symbolic(record) == is_step)
      continue;
    if (!std::exchange(function->has_effect, true)) {
      parameters.insert(parameters.begin(), {tape.operands(record).back(), kToken});
      results.insert(results.begin(), {nullptr, kToken});
    }
    results.front().datum = tape.results(record).back();
  }
  Slice slice = Slice::of(tape, {parameters, results, start, stop, resume});

  Captured captured{function};
  for (size_t i = function->has_effect ? 1 : 0; i < slice.inputs.size(); ++i) {
    function->argument_types.push_back(slice.graph.inputs[i].type);
    if (i >= parameters.size()) captured.others.push_back({slice.inputs[i], slice.graph.inputs[i].type});
  }
  for (size_t first = 0; const OpRef& op : slice.graph.ops) {
    for (const size_t seed : op->seeds) function->seeds.push_back(first + seed);
    first += op->scalar_count;
  }
  function->key = slice.graph.key();
  function->graph = std::move(slice.graph);
  function->scalars = std::move(slice.scalars);
  return captured;
}

OpRef call_op(const FunctionRef& function, const Types& operands) {
  check_types("call", function->argument_types, operands);
  return std::make_shared<const Call>(function, /*is_inline=*/false);
}

OpRef inline_op(const FunctionRef& function) {
  return std::make_shared<const Call>(function, /*is_inline=*/true);
}

OpRef while_op(const FunctionRef& condition, const FunctionRef& body, const Types& operands) {
  const Types& verdict = condition->result_types;
  require(verdict.size() == 1 && verdict[0].dtype == DType::kBool && verdict[0].numel() == 1,
          ErrorKind::kValue, "while_loop: the condition must give one bool");
  require(!condition->has_effect, ErrorKind::kNotImplemented,
          "while_loop: the condition cannot run a collective");
  const size_t carried = body->result_types.size(), tested = condition->argument_types.size();
  require(carried <= tested && tested <= operands.size(), ErrorKind::kValue,
          "while_loop: the body gives {} tensors, which is not the number that the loop carries", carried);
  check_types("while_loop's condition", condition->argument_types, part(operands, 0, tested));
  check_types("while_loop's body", body->argument_types,
              joined(part(operands, 0, carried), part(operands, tested)));
  check_types("the result of while_loop's body", part(operands, 0, carried), body->result_types);
  return std::make_shared<const While>(condition, body, operands);
}

OpRef scan_op(const FunctionRef& body, const ScanShape& shape, const Types& operands) {
  require(shape.length >= 0, ErrorKind::kValue, "scan: the length cannot be {}", shape.length);
  Types arguments = operands;
  for (Type& type : std::span(arguments).subspan(shape.carried, shape.sliced)) {
    require(type.rank() > 0 && type.dims[0] == shape.length, ErrorKind::kValue,
            "scan: expected a tensor of length {}, but got the shape {}", shape.length, type.dims);
    type.dims = part(type.dims, 1);
  }
  check_types("scan's body", body->argument_types, arguments);
  check_types("the carry of scan's body", part(operands, 0, shape.carried),
              part(body->result_types, 0, std::min(shape.carried, body->result_types.size())));
  return std::make_shared<const Scan>(body, shape, operands);
}

}  // namespace lazuli::tape
