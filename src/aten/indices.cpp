#include "aten/indices.h"

#include <utility>

#include "base/error.h"

namespace lazuli::aten {
namespace {

using IndexList = c10::List<std::optional<at::Tensor>>;

bool is_mask(const at::Tensor& index) {
  return index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
}

void append_positions(IndexList& indices, const at::Tensor& mask, const at::Tensor& self) {
  const auto first = static_cast<int64_t>(indices.size());
  require(first + mask.dim() <= self.dim() && self.sizes().slice(first, mask.dim()) == mask.sizes(),
          ErrorKind::kIndex,
          "The shape of the mask {} does not match the shape of the indexed tensor {} at index {}",
          mask.sizes().vec(), self.sizes().vec(), first);
  for (const at::Tensor& positions : mask.nonzero().unbind(1)) indices.push_back(positions.to(self.device()));
}

}  // namespace

void upload_indices(Arguments arguments, bool expand_masks) {
  const at::Tensor& self = arguments[0].toTensor();
  std::vector<at::Tensor> given;
  for (const c10::IValue& entry : arguments[1].toListRef())
    given.push_back(entry.isNone() ? at::Tensor() : entry.toTensor());
  const auto must_move = [](const at::Tensor& index) { return index.is_cpu() && index.dim() > 0; };
  if (!self.is_xla() || std::ranges::none_of(given, must_move)) return;

  const auto is_device_mask = [](const at::Tensor& index) { return index.is_xla() && is_mask(index); };
  expand_masks = (expand_masks || std::ranges::count_if(given, &at::Tensor::defined) > 1) &&
                 std::ranges::none_of(given, is_device_mask);
  IndexList indices;
  for (const at::Tensor& index : given) {
    if (must_move(index) && expand_masks && is_mask(index)) {
      append_positions(indices, index, self);
    } else {
      indices.push_back(must_move(index) ? index.to(self.device()) : index);
    }
  }
  arguments[1] = std::move(indices);
}

}  // namespace lazuli::aten
