// What the Python binding asks of streams, which may be any library's. No CUDA header is needed.
#pragma once

namespace pynorm::cuda::streams {

bool is_capturing(int device, void* stream);

// Makes the work queued on `then` from now on wait for all the work queued on `first` so far. Does
// nothing if only one of them is capturing: a graph cannot refer to work outside it, so whoever
// launches the graph must order it.
void order(int device, void* first, void* then);

void wait_for(int device, void* stream);

}  // namespace pynorm::cuda::streams
