// Chooses how attention is recorded, in the same way for every target. Like PyTorch, it takes a fused form
// where one applies; `torch.nn.attention.sdpa_kernel(SDPBackend.MATH)` asks for PyTorch's composite.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "aten/attention_operators.h"
#include "aten/errors.h"
#include "aten/tensor.h"
#include "base/settings.h"
#include "lower/blocked_attention.h"

namespace lazuli::aten {
namespace {

using at::Tensor;
using Mask = std::optional<Tensor>;

constexpr double kMasked = -std::numeric_limits<double>::infinity();

bool is_plain(const Tensor& x) {
  return x.is_xla() && !x.is_nested() && !x.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         x.numel() > 0 && !x._fw_grad(0).defined();
}

bool has_16_bits(const Tensor& x) {
  return x.scalar_type() == c10::kBFloat16 || x.scalar_type() == c10::kHalf;
}

bool suits_fused_mask(const Tensor& mask, const Tensor& query, const Tensor& key) {
  if (!is_plain(mask) || mask.requires_grad() || (mask.dim() != 2 && mask.dim() != 4)) return false;
  const std::array sizes{query.size(0), query.size(1), query.size(2), key.size(2)};
  const auto fits = [](int64_t size, int64_t wanted) { return size == wanted || size == 1; };
  return std::ranges::equal(mask.sizes(), std::span(sizes).last(mask.dim()), fits) &&
         (mask.scalar_type() == c10::kBool || mask.scalar_type() == query.scalar_type());
}

bool can_fuse(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask,
              bool shares_heads) {
  constexpr int64_t kFewestElements = 2048;  // A smaller one has nothing to gain.
  const auto suits = [&](const Tensor* x) {
    return is_plain(*x) && x->dim() == 4 && x->stride(3) == 1 && x->scalar_type() == query.scalar_type();
  };
  return std::ranges::all_of(std::array{&query, &key, &value}, suits) && key.sizes() == value.sizes() &&
         (query.scalar_type() == c10::kFloat || has_16_bits(query)) && query.size(0) == key.size(0) &&
         query.size(3) == key.size(3) && key.numel() >= kFewestElements &&
         (shares_heads ? query.size(1) % key.size(1) == 0 : query.size(1) == key.size(1)) &&
         (!mask || suits_fused_mask(*mask, query, key));
}

// PyTorch's composite widens 16-bit operands, which would take its matmuls off an accelerator's matrix units.
// What is unusual or wrong is still left to it.
bool can_stay_narrow(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask,
                     bool shares_heads) {
  const auto suits = [&](const Tensor* x) {
    return has_cell(*x) && is_plain(*x) && x->dim() >= 3 && x->scalar_type() == query.scalar_type() &&
           (!shares_heads || query.size(-3) % x->size(-3) == 0);
  };
  return has_16_bits(query) && std::ranges::all_of(std::array{&query, &key, &value}, suits) &&
         (!mask || (is_plain(*mask) && mask->dim() <= query.dim() &&
                    (mask->scalar_type() == c10::kBool || mask->scalar_type() == c10::kFloat ||
                     mask->scalar_type() == query.scalar_type())));
}

// The values of the float32 matmul, with the gradients of the narrow one, which itself is never computed.
Tensor float32_scores(const Tensor& query, const Tensor& key) {
  Tensor scores = query.matmul(key.mT()).to(c10::kFloat);
  if (!has_16_bits(query)) return scores;
  const at::NoGradGuard values_only;
  return scores.copy_(query.to(c10::kFloat).matmul(key.to(c10::kFloat).mT()));
}

Tensor attention_weights(const Tensor& query, const Tensor& key, const Mask& mask, bool is_causal,
                         double scale) {
  Tensor scores = float32_scores(query, key).mul(scale);
  const Mask seen = is_causal ? query.new_ones({query.size(-2), key.size(-2)}, c10::kBool).tril() : Mask();
  for (const Mask& each : {mask, seen}) {
    if (each && each->defined())
      scores = each->scalar_type() == c10::kBool ? at::where(*each, scores, kMasked) : scores.add(*each);
  }
  return at::_safe_softmax(scores, -1);
}

double scale_for(const Tensor& query, std::optional<double> scale) {
  return scale.value_or(1 / std::sqrt(query.size(-1)));
}

// Those before the last two, and at least the heads.
c10::SymDimVector batch_of(const Tensor& x) {
  const auto sizes = x.sym_sizes().slice(0, x.dim() - 2);
  return sizes.empty() ? c10::SymDimVector{1} : c10::SymDimVector(sizes.begin(), sizes.end());
}

// `torch.func` cannot take the autograd function of our own operator. What is wrong is left to PyTorch's
// checks.
bool suits_long_form(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask,
                     bool shares_heads) {
  const auto suits = [&](const Tensor* x) {
    return x->is_xla() && !x->is_nested() && x->dim() >= (shares_heads ? 3 : 2) &&
           x->scalar_type() == query.scalar_type() && x->sym_numel() > 0 &&
           (!shares_heads || query.sym_size(-3) % x->sym_size(-3) == 0);
  };
  return std::ranges::all_of(std::array{&query, &key, &value}, suits) && query.is_floating_point() &&
         lower::is_long_attention(query.sym_size(-2), key.sym_size(-2)) &&
         !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode) &&
         (!mask || (mask->dim() <= std::max(query.dim(), key.dim()) &&
                    (mask->scalar_type() == c10::kBool || mask->scalar_type() == c10::kFloat ||
                     mask->scalar_type() == query.scalar_type())));
}

// Python has the kernel, and declines with None.
Mask on_pallas(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask, double dropout,
               bool is_causal, std::optional<double> scale) {
  if (!with_torch_errors([] { return settings::flag("LAZULI_PALLAS_ATTENTION"); })) return std::nullopt;
  torch::jit::Stack stack{query, key, value, mask, dropout, is_causal, scale};
  c10::Dispatcher::singleton().findSchemaOrThrow("lazuli::pallas_attention", "").callBoxed(stack);
  return stack[0].toOptional<Tensor>();
}

// Brings any batch dimensions, which may broadcast, to one batch and the heads.
Tensor long_attention(const Tensor& query, const Tensor& key, const Tensor& value, Mask mask, double dropout,
                      bool is_causal, std::optional<double> scale, bool shares_heads) {
  c10::SymDimVector batch = batch_of(query);
  int64_t key_heads = 1;
  for (const Tensor* x : {&key, &value}) {
    c10::SymDimVector own = batch_of(*x);
    key_heads = std::lcm(key_heads, own.back().guard_int(__FILE__, __LINE__));
    if (shares_heads) own.back() = 1;
    batch = at::infer_size_symdimvector(batch, own);
  }
  const auto in_four_dims = [&](const Tensor& x, const c10::SymInt& heads) {
    c10::SymDimVector sizes = batch;
    sizes.back() = heads;
    sizes.append({x.sym_size(-2), x.sym_size(-1)});
    const Tensor whole = x.expand_symint(sizes);
    return whole.dim() == 3 ? whole.unsqueeze(0) : whole.flatten(0, -4);
  };
  const auto shared = [&](const Tensor& x) {
    const c10::SymInt heads = batch_of(x).back();
    const bool fits = heads == key_heads || heads == 1;
    return in_four_dims(fits ? x : x.repeat_interleave_symint(key_heads / heads, -3), key_heads);
  };
  if (mask && mask->dim() > 3 && batch.size() > 2) mask = in_four_dims(*mask, mask->sym_size(-3));
  const Tensor q = in_four_dims(query, batch.back()), k = shared(key), v = shared(value);
  const Mask offered = on_pallas(q, k, v, mask, dropout, is_causal, scale);
  const Tensor result =
      offered ? *offered : std::get<0>(attention(q, k, v, mask, {}, {}, {}, dropout, is_causal, scale, {}));
  if (std::max({query.dim(), key.dim(), value.dim()}) == 2) batch.clear();
  batch.append({result.sym_size(2), result.sym_size(3)});
  return batch.size() == 4 ? result : result.reshape_symint(batch);
}

// A user who asks for one of CUDA's fused kernels wants a fused form.
bool may_fuse() {
  const at::Context& context = at::globalContext();
  return context.userEnabledFlashSDP() || context.userEnabledMemEfficientSDP() ||
         context.userEnabledCuDNNSDP();
}

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const Mask& given_mask, double dropout, bool is_causal,
                                    std::optional<double> scale, bool shares_heads) {
  Mask mask = given_mask && given_mask->defined() ? given_mask : std::nullopt;
  const auto for_each_head = [&](const Tensor& x) {
    return !shares_heads || x.size(-3) == query.size(-3)
               ? x
               : x.repeat_interleave(query.size(-3) / x.size(-3), -3);
  };
  if (may_fuse() && suits_long_form(query, key, value, mask, shares_heads))
    return long_attention(query, key, value, mask, dropout, is_causal, scale, shares_heads);
  if (may_fuse() && dropout == 0 && can_fuse(query, key, value, mask, shares_heads)) {
    if (mask && mask->scalar_type() == c10::kBool) mask = at::where(*mask, query.new_zeros({}), kMasked);
    return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
        query, for_each_head(key), for_each_head(value), 0, is_causal, mask, scale));
  }
  if (may_fuse() && !(mask && is_causal) && can_stay_narrow(query, key, value, mask, shares_heads)) {
    const Tensor weights =
        attention_weights(query, for_each_head(key), mask, is_causal, scale_for(query, scale));
    return at::dropout(weights, dropout, /*train=*/true).to(query.scalar_type()).matmul(for_each_head(value));
  }
  return at::native::scaled_dot_product_attention(query, key, value, given_mask, dropout, is_causal, scale,
                                                  shares_heads);
}

// The fused gradient has no derivative of its own, so under `create_graph` it is made of operators that do.
std::tuple<Tensor, Tensor, Tensor> fused_gradient(const Tensor& grad, const Tensor& query, const Tensor& key,
                                                  const Tensor& value, const Tensor& result,
                                                  const Tensor& logsumexp, double dropout, bool is_causal,
                                                  const Mask& mask, std::optional<double> scale) {
  if (!at::GradMode::is_enabled() ||
      !std::ranges::any_of(std::array{&grad, &query, &key, &value}, &Tensor::requires_grad)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return at::_scaled_dot_product_flash_attention_for_cpu_backward(
        grad, query, key, value, result, logsumexp, dropout, is_causal, mask, scale);
  }
  const c10::impl::ExcludeDispatchKeyGuard as_one_kernel(c10::autocast_dispatch_keyset);
  const Tensor weights = attention_weights(query, key, mask, is_causal, scale_for(query, scale));
  const Tensor terms = weights.mul(float32_scores(grad, value));
  const Tensor of_scores = terms.sub(weights.mul(terms.sum(-1, /*keepdim=*/true)))
                               .mul(scale_for(query, scale))
                               .to(query.scalar_type());
  return {of_scores.matmul(key), of_scores.mT().matmul(query),
          weights.to(query.scalar_type()).mT().matmul(grad)};
}

TORCH_LIBRARY_FRAGMENT(lazuli, library) {
  library.def(
      "pallas_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float dropout_p, bool "
      "is_causal, "
      "float? scale) -> Tensor?");
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("scaled_dot_product_attention", TORCH_FN(scaled_dot_product_attention));
  library.impl("_scaled_dot_product_flash_attention_for_cpu_backward", TORCH_FN(fused_gradient));
}

// It is reached under `inference_mode`.
TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("scaled_dot_product_attention", TORCH_FN(scaled_dot_product_attention));
}

}  // namespace
}  // namespace lazuli::aten
