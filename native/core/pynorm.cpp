#include "pynorm.h"

#include "canonical.h"
#include "checks.h"

namespace pynorm {
namespace {

const Backend& backend_of(const Context& context) {
  return context.backend ? *context.backend : cpu_backend();
}

template <class Arrays>
void run(const Norm& norm, const Arrays& arrays, const Context& context) {
  const Stages stages = check(norm, arrays);
  Workspace workspace(backend_of(context), context);
  if (has_any(stages, kGeneralOnly)) return run_general(norm, arrays, stages, workspace);
  if (run_in_other_family(norm, arrays, stages, workspace)) return;
  if (run_in_pieces(norm, arrays, stages, workspace)) return;
  run_whole(norm, arrays, stages, workspace);
}

}  // namespace

void forward(const Norm& norm, const Forward& arrays, const Context& context) {
  run(norm, arrays, context);
}

void backward(const Norm& norm, const Backward& arrays, const Context& context) {
  run(norm, arrays, context);
}

}  // namespace pynorm
