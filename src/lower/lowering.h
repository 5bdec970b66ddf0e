// All that a file of lowerings includes. A lowering is a function from symbolic values and attributes to
// symbolic values, with one parameter for each argument in its operator's schema:
//
//   Value softplus(Value x, Scalar beta, Scalar threshold) { ... }
//   LOWER(softplus, kPointwise);
//
// It serves every overload of that name whose arguments fit its parameters, in-place and out= forms included.
//
//   Value, Values       A tensor or a number, or a list of tensors, promoted as the traits say.
//                       None is an undefined Value.
//   Value&, Values&     The same, and what the function leaves in it is written back.
//   AsIs                A tensor that takes no part in promotion, such as a mask.
//   Indices             The list of advanced indexing, whose tensors may be on the CPU.
//   Scalar              A number that may change without a new compile. It is weak: see hlo::Value.
//   Element             A Scalar that must fit the first result's dtype.
//   Special<1.0, ...>   A Scalar that is a constant when it has one of these values.
//   Promoted<2.0, ...>  A Value that is a constant when it is a number with one of these values.
//   Seed                A generator's next key. One that the schema lacks may come last.
//   Type                A tensor of which only the dtype and shape matter.
//   int64_t, double, bool, Dims, std::vector<double>, std::string, DType, and std::optional of these
//                       Attributes: each new value is a new program. A Dims that is None is empty.
//   Unused              Anything.
#pragma once

#include <array>
#include <optional>
#include <type_traits>
#include <utility>

#include "hlo/elementwise.h"
#include "hlo/scalars.h"
#include "hlo/shape.h"
#include "hlo/structured.h"
#include "lower/common.h"
#include "lower/registry.h"

namespace lazuli::lower {

struct AsIs : Value {};
struct Indices : Values {};
struct Scalar : Value {};
struct Element : Value {};
struct Seed : Value {};
struct Unused {};

template <double... kValues>
struct Special : Value {};

template <double... kValues>
struct Promoted : Value {};

struct Traits {
  Promote promote;
  Strides strides;
};

constexpr Traits kPointwise{Promote::kCommon, Strides::kElementwise};
constexpr Traits kPointwiseToFloat{Promote::kToFloat, Strides::kElementwise};
constexpr Traits kPointwiseExactly{Promote::kExactly, Strides::kElementwise};

namespace detail {

template <typename T>
struct Reader;

template <typename T, Kind kKind, typename Held = T>
struct Reads {
  static constexpr Parameter kParameter{.kind = kKind};
  static T read(Argument& argument) { return static_cast<T>(std::get<Held>(argument)); }
};

// For types that have a natural value for None.
template <typename T, Kind kKind, typename Held = T>
struct ReadsOrEmpty {
  static constexpr Parameter kParameter{.kind = kKind, .optional = true};
  static T read(Argument& argument) {
    const Held* held = std::get_if<Held>(&argument);
    return held != nullptr ? T{*held} : T{};
  }
};

// clang-format off
template <> struct Reader<Value> : ReadsOrEmpty<Value, Kind::kValue> {};
template <> struct Reader<Values> : Reads<Values, Kind::kValues> {};
template <> struct Reader<AsIs> : ReadsOrEmpty<AsIs, Kind::kAsIs, Value> {};
template <> struct Reader<Indices> : ReadsOrEmpty<Indices, Kind::kIndices, Values> {};
template <> struct Reader<Scalar> : ReadsOrEmpty<Scalar, Kind::kScalar, Value> {};
template <> struct Reader<Element> : ReadsOrEmpty<Element, Kind::kElement, Value> {};
template <> struct Reader<Seed> : ReadsOrEmpty<Seed, Kind::kSeed, Value> {};
template <> struct Reader<Type> : Reads<Type, Kind::kType> {};
template <> struct Reader<int64_t> : Reads<int64_t, Kind::kInt> {};
template <> struct Reader<double> : Reads<double, Kind::kFloat> {};
template <> struct Reader<bool> : Reads<bool, Kind::kBool, int64_t> {};
template <> struct Reader<Dims> : ReadsOrEmpty<Dims, Kind::kInts> {};
template <> struct Reader<std::vector<double>> : ReadsOrEmpty<std::vector<double>, Kind::kFloats> {};
template <> struct Reader<std::string> : Reads<std::string, Kind::kString> {};
template <> struct Reader<DType> : Reads<DType, Kind::kDType, int64_t> {};
// clang-format on

template <typename T>
struct Reader<const T&> : Reader<T> {};

template <typename T>
struct Reader<T&> {
  static constexpr Parameter kParameter{
      .kind = Reader<T>::kParameter.kind, .optional = Reader<T>::kParameter.optional, .mutated = true};
  static T& read(Argument& argument) { return std::get<T>(argument); }
};

template <typename T>
struct Reader<std::optional<T>> {
  static constexpr Parameter kParameter{.kind = Reader<T>::kParameter.kind, .optional = true};
  static std::optional<T> read(Argument& argument) {
    if (std::holds_alternative<std::monostate>(argument)) return std::nullopt;
    return Reader<T>::read(argument);
  }
};

template <typename T, Kind kKind, double... kValues>
struct ReadsSpecial : ReadsOrEmpty<T, kKind, Value> {
  static constexpr std::array kSpecial{kValues...};
  static constexpr Parameter kParameter{.kind = kKind, .optional = true, .special = kSpecial};
};

template <double... kValues>
struct Reader<Special<kValues...>> : ReadsSpecial<Special<kValues...>, Kind::kScalar, kValues...> {};

template <double... kValues>
struct Reader<Promoted<kValues...>> : ReadsSpecial<Promoted<kValues...>, Kind::kValue, kValues...> {};

template <>
struct Reader<Unused> {
  static constexpr Parameter kParameter{.kind = Kind::kUnused, .optional = true};
  static Unused read(Argument& /*argument*/) { return {}; }
};

template <typename Result, typename... Args>
Values invoke(void (*erased)(), std::span<Argument> arguments) {
  const auto call = [&]<size_t... kAt>(std::index_sequence<kAt...>) {
    return reinterpret_cast<Result (*)(Args...)>(erased)(Reader<Args>::read(arguments[kAt])...);
  };
  if constexpr (std::is_void_v<Result>) {
    call(std::index_sequence_for<Args...>());
    return {};
  } else {
    return Values{call(std::index_sequence_for<Args...>())};
  }
}

inline void set(Lowering& lowering, Promote promote) { lowering.promote = promote; }
inline void set(Lowering& lowering, Strides strides) { lowering.strides = strides; }
inline void set(Lowering& lowering, Overlap overlap) { lowering.overlap = overlap; }
inline void set(Lowering& lowering, Matmuls matmuls) { lowering.matmuls = matmuls; }
inline void set(Lowering& lowering, Bounds bounds) { lowering.bounds = bounds; }
inline void set(Lowering& lowering, Check check) { lowering.check = check; }
inline void set(Lowering& lowering, OperandCheck check) { lowering.operand_check = check; }

inline void set(Lowering& lowering, Traits traits) {
  lowering.promote = traits.promote;
  lowering.strides = traits.strides;
}

template <typename Result, typename... Args>
Lowering& add_function(std::string_view name, Result (*function)(Args...)) {
  return lowerings().emplace_back(Lowering{.name = name,
                                           .parameters = {Reader<Args>::kParameter...},
                                           .function = reinterpret_cast<void (*)()>(function),
                                           .invoke = invoke<Result, Args...>});
}

bool add_lowering(std::string_view name, auto function, auto... traits) noexcept {
  [[maybe_unused]] Lowering& lowering = add_function(name, +function);
  (set(lowering, traits), ...);
  return true;
}

}  // namespace detail
}  // namespace lazuli::lower

#define LAZULI_PASTE(first, second) first##second
#define LAZULI_LOWERED(number) LAZULI_PASTE(kLowered, number)

// LOWER_AS("name", function or lambda, traits...), with the traits of registry.h in any order.
#define LOWER_AS(...) \
  [[maybe_unused]] const bool LAZULI_LOWERED(__COUNTER__) = ::lazuli::lower::detail::add_lowering(__VA_ARGS__)
#define LOWER(function, ...) LOWER_AS(#function, function __VA_OPT__(, ) __VA_ARGS__)

// LOWER_PAIR("name", Class), for an operator on images and its "name_backward", which are the class's static
// functions `forward` and `backward`.
#define LOWER_PAIR(name, ...)                                                                        \
  LOWER_AS(name, __VA_ARGS__::forward, Promote::kSame, Strides::kAnyInputFormat) &&                  \
      ::lazuli::lower::detail::add_lowering(name "_backward", __VA_ARGS__::backward, Promote::kSame, \
                                            Strides::kAnyInputFormat)
