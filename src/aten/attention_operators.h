// `lazuli::attention`, whose memory is linear in the length. docs/attention.md has its arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace lazuli::aten {

using OptionalTensor = std::optional<at::Tensor>;

// The result and the logsumexp.
std::tuple<at::Tensor, at::Tensor> attention(const at::Tensor& query, const at::Tensor& key,
                                             const at::Tensor& value, const OptionalTensor& mask,
                                             const OptionalTensor& query_segments,
                                             const OptionalTensor& key_segments,
                                             const OptionalTensor& key_ranges, double dropout, bool is_causal,
                                             std::optional<double> scale, std::optional<double> soft_cap);

}  // namespace lazuli::aten
