#include "backends/cpu/flash.h"

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <limits>

namespace lazuli::cpu {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// Calls `work(first, count, mask)` for runs of the queries. The mask is of floats, and hides what causality
// does.
void for_each_run(const Flash& flash, const auto& work) {
  constexpr int64_t kLongestRun = 1024;  // ATen takes its largest blocks from 768 queries on.
  const int64_t queries = flash.query.size(2), keys = flash.key.size(2);
  const int64_t length = flash.mask.size(2) > 1 || flash.is_causal ? kLongestRun : queries;
  for (int64_t first = 0; first < queries; first += length) {
    const int64_t count = std::min(length, queries - first);
    Tensor mask = flash.mask.size(2) > 1 ? flash.mask.narrow(2, first, count) : flash.mask;
    mask = mask.scalar_type() == c10::kBool ? at::where(mask, flash.query.new_zeros({}), kHidden)
                                            : mask.to(c10::kFloat);
    if (flash.is_causal)
      mask = at::where(mask.new_ones({count, keys}, c10::kBool).tril(first), mask, kHidden);
    work(first, count, mask);
  }
}

Tensor joined(const Tensors& runs) { return runs.size() == 1 ? runs[0] : at::cat(runs, 2); }

}  // namespace

Tensors Flash::forward() const {
  if (!mask.defined()) {
    const auto [result, logsumexp] =
        at::cpu::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, is_causal, {}, scale);
    return {result, logsumexp};
  }
  Tensors results, logsumexps;
  for_each_run(*this, [&](int64_t first, int64_t count, const Tensor& added) {
    const auto [result, logsumexp] = at::cpu::_scaled_dot_product_flash_attention_for_cpu(
        query.narrow(2, first, count), key, value, 0, false, added, scale);
    results.push_back(result);
    // ATen gives 0 for a query that sees no key.
    logsumexps.push_back(logsumexp.masked_fill_(added.amax(3).eq(kHidden), kHidden));
  });
  return {joined(results), joined(logsumexps)};
}

Tensors Flash::backward(const Tensor& grad, const Tensor& result, const Tensor& logsumexp) const {
  if (!mask.defined()) {
    const auto [of_query, of_key, of_value] = at::cpu::_scaled_dot_product_flash_attention_for_cpu_backward(
        grad, query, key, value, result, logsumexp, 0, is_causal, {}, scale);
    return {of_query, of_key, of_value};
  }
  const Tensor finite = logsumexp.masked_fill(logsumexp.eq(kHidden), 0);
  Tensors of_queries;
  Tensor of_keys, of_values;
  for_each_run(*this, [&](int64_t first, int64_t count, const Tensor& added) {
    const auto own = [&](const Tensor& x) { return x.narrow(2, first, count); };
    const auto [of_query, of_key, of_value] = at::cpu::_scaled_dot_product_flash_attention_for_cpu_backward(
        own(grad), own(query), key, value, own(result), own(finite), 0, false, added, scale);
    of_queries.push_back(of_query);
    of_keys = first == 0 ? of_key : of_keys.add_(of_key);
    of_values = first == 0 ? of_value : of_values.add_(of_value);
  });
  return {joined(of_queries), of_keys, of_values};
}

}  // namespace lazuli::cpu
