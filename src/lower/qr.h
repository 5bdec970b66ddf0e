// Householder's QR, on stacks. Q is the product of the reflectors I - tau v v^H, as LAPACK stores them: each
// v lies below the diagonal, where it starts with a 1 that is left out.
#pragma once

#include "lower/common.h"

namespace lazuli::lower {

struct Reflected {
  Value factors;  // R, with the reflectors below it.
  Value tau;
};

Reflected factor_qr(Value a);

// The first `count` columns of Q.
Value columns_of_q(const Reflected& qr, int64_t count);

}  // namespace lazuli::lower
