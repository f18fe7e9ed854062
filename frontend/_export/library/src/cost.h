// The cost model. It follows gemmery/runtime/cost.py line by line, and gives the same bits.
#pragma once

#include "catalog.h"

namespace gemmery::internal {

// In seconds.
double price(const Traits& kernel, const Demands& demands, const Work& work, const Target& target);

}  // namespace gemmery::internal
