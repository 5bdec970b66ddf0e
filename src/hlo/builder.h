// Builds a StableHLO function. A builder is the current one on its thread while it exists, so that the
// functions in elementwise.h, shape.h and structured.h compose like arithmetic: `x * logistic(x)`.
//
// Every operation infers its result's type and checks its operands, and a mismatch throws. That makes a
// lowering its own shape function.
#pragma once

#include <concepts>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/error.h"
#include "hlo/type.h"

namespace lazuli::hlo {

using Number = std::variant<int64_t, double>;

inline double to_double(const Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

// The shapes of expression that XLA's simplifier may see in a value, as bits. See exactness.h.
using Forms = uint16_t;

struct AxisRule;
struct Node;

// One result of a node, or nothing when default-constructed.
//
// A weak value is a number rather than a tensor: in an operation it takes the other operand's dtype, as a
// Python number does in PyTorch. C++ numbers convert to weak constants.
class Value {
 public:
  Value() = default;
  Value(const Node* node, int index) : node_(node), index_(index) {}
  Value(std::integral auto number) : Value(Number(static_cast<int64_t>(number))) {}
  Value(std::floating_point auto number) : Value(Number(static_cast<double>(number))) {}
  explicit Value(const Number& number);

  bool defined() const { return node_ != nullptr; }
  bool same_as(Value other) const { return node_ == other.node_ && index_ == other.index_; }
  const Node& node() const;
  int index() const { return index_; }

  const Type& type() const;
  DType dtype() const { return type().dtype; }
  const Dims& dims() const { return type().dims; }
  int64_t rank() const { return type().rank(); }
  int64_t numel() const { return type().numel(); }
  int64_t size(int64_t axis) const;  // A negative axis counts from the end.

  bool weak() const { return weak_; }
  Value weakened(bool weak = true) const {
    Value copy = *this;
    copy.weak_ = weak;
    return copy;
  }

  // See host_memory.h.
  bool is_on_host() const { return is_on_host_; }
  Value on_host(bool is_on_host = true) const {
    Value copy = *this;
    copy.is_on_host_ = is_on_host;
    return copy;
  }

  // Whether this is known, while building, to be the constant `number`.
  bool is(double number) const;

 private:
  const Node* node_ = nullptr;
  int index_ = 0;
  bool weak_ = false;
  bool is_on_host_ = false;
};

using Values = std::vector<Value>;

struct Node {
  std::string_view op;  // Empty for a parameter.
  Values operands;
  std::vector<Type> types;
  std::string attributes;            // In MLIR's syntax.
  std::vector<std::string> regions;  // Likewise.
  // What the attributes say, for folding and padding: the axes of a transpose, broadcast, iota, reversal or
  // concatenation; a slice's starts and then its steps; a padding's low amounts and then its interior ones.
  Dims axes;
  std::optional<Number> constant;
  Value scalar;  // The row that it decodes. See scalars.h.
  Dims equals;   // Of a manual value: for each device, the first that is known to hold the same.
  int64_t id = 0;
  size_t location = 0;  // Its place among the module's. The first is none.
  Forms forms = 0;
  bool is_elementwise = false;
  std::shared_ptr<const AxisRule> rule;  // Only in a sketch. See sketching.h.
};

// An error that only the data can show. The program computes `happened` and carries on with clamped values.
struct Fault {
  Value happened;
  ErrorKind kind;
  std::string message;
  size_t op = 0;  // The position of the record that it belongs to.
};

class Builder {
 public:
  Builder();
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder();

  static Builder& current();

  Value parameter(Type type);
  const Node& add(Node node);

  const std::deque<Node>& nodes() const { return nodes_; }
  const Values& parameters() const { return parameters_; }
  std::vector<Fault>& faults() { return faults_; }

  // Values stay good for as long as the result lives.
  std::deque<Node> take_nodes() { return std::move(nodes_); }

  bool is_main() const { return outer_ == nullptr; }

  // The nodes to come belong to the next of PyTorch's operators.
  void begin_operator() { operator_id_ = first_id_ + std::ssize(nodes_); }
  bool is_of_earlier_operator(Value x) const { return x.node().id < operator_id_; }

  // That of the nodes to come.
  size_t location = 0;

  // XLA allows few operations in the body of a reduction, sort or scatter.
  bool is_scalar_region = false;

  // See sketching.h.
  bool is_sketch = false;

 private:
  Builder* outer_;
  // Ids go on from the outer builder's, because MLIR does not let a region shadow a name.
  int64_t first_id_;
  int64_t operator_id_ = 0;
  std::deque<Node> nodes_;
  Values parameters_;
  std::vector<Fault> faults_;
};

// Adds a node with one result to the current builder.
Value emit(std::string_view op, Values operands, Type type, std::string attributes = {});

Values results_of(const Node& node);

// The body of a reduction, sort or scatter: a function of scalars, which may use no value from outside.
using Body = std::function<Values(const Values&)>;
std::string region(const std::vector<DType>& parameters, const Body& body);

// A 0-d constant.
Value constant(Number number, DType dtype);

// The attribute `name = array<i64: ...>`.
std::string array_attribute(std::string_view name, const Dims& values);

}  // namespace lazuli::hlo
