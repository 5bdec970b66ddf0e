// PyTorch ships fmt's headers without its library. Compiling the out-of-line parts once, here, saves every
// other file from doing so in header-only mode.
#include <fmt/format-inl.h>

namespace fmt::detail {

template auto decimal_point_impl<char>(locale_ref) -> char;
template auto thousands_sep_impl<char>(locale_ref) -> thousands_sep_result<char>;
template auto dragonbox::to_decimal<float>(float) noexcept -> dragonbox::decimal_fp<float>;
template auto dragonbox::to_decimal<double>(double) noexcept -> dragonbox::decimal_fp<double>;

}  // namespace fmt::detail

template auto fmt::locale_ref::get<std::locale>() const -> std::locale;
