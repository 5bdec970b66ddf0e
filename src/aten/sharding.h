// The shardings of tensors. `_XLAC.pyi` says what most of these promise.
#pragma once

#include "aten/values.h"
#include "hlo/sharding.h"

namespace lazuli::aten {

void mark_sharding(const at::Tensor& tensor, const hlo::ShardingRef& sharding);
void clear_sharding(const at::Tensor& tensor);
hlo::ShardingRef sharding_of(const at::Tensor& tensor);
bool is_marked(const at::Tensor& tensor);

// To a tensor of the same shape that has not been written. The second does nothing unless the source is
// marked.
void pass_on_sharding(const at::Tensor& source, const at::Tensor& fresh);
void pass_on_mark(const at::Tensor& source, const at::Tensor& fresh);

Tensors local_shards(const at::Tensor& tensor);
void load_local_shards(const at::Tensor& tensor, const Tensors& shards);

Tensors shard_as(const at::Tensor& first, const at::Tensor& second);
at::Tensor to_manual(const at::Tensor& tensor, const hlo::ShardingRef& sharding);
at::Tensor from_manual(const at::Tensor& tensor, const hlo::ShardingRef& sharding, const hlo::Dims& dims);

}  // namespace lazuli::aten
