// The functions that XLA calls. Each takes these attributes, all arrays of int64:
//   options  the Norm; see pack()
//   rows     for each input and then each result, its row in the table of operands, or kMessages
//   repeats  one number: the leading axes, the same in every buffer, along which the call repeats
// A uint32 buffer holds float64 values, as pairs along its last axis: JAX may have no 64-bit types.
#pragma once

#include "ffi.h"
#include "pynorm.h"

namespace pynorm::xla {

// XLA runs collectives itself, so a synchronized batch norm takes two calls. The first has a
// kMessages result: it stops at the exchange and returns its rank's message. The second has a
// kMessages input with all the ranks' messages.
constexpr int kMessages = -1;

ffi::Handler* cpu_handler(bool backward);
ffi::Handler* cuda_handler(bool backward, const Backend* cuda_backend);

}  // namespace pynorm::xla
