// How a problem's work falls on a device. This follows gemmery/runtime/work.py line by line, for one instance.
#pragma once

#include "request.h"

namespace gemmery::internal {

// numpy's, for numbers that are not NaN. A truth is 0 or 1.
inline double minimum(double one, double other) { return other < one ? other : one; }
inline double maximum(double one, double other) { return other > one ? other : one; }
inline double where(double truth, double yes, double no) { return truth != 0 ? yes : no; }

// Unless the request gives the splits, a split-K instance takes as many as fill the device `fill` times over.
Work lay_out(const Traits& kernel, const Request& request, double fill);

}  // namespace gemmery::internal
