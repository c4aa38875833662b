// What the Python binding asks of streams, which may be any library's. No CUDA header is needed.
#pragma once

namespace pynorm::cuda::streams {

bool is_capturing(int device, void* stream);

// What is queued on `then` from now on starts after all that `first` holds. Nothing is done if just
// one of them is capturing: a graph cannot refer to work outside it, so its launch must be ordered.
void order(int device, void* first, void* then);

void wait_for(int device, void* stream);

}  // namespace pynorm::cuda::streams
