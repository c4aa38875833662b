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
  check(norm, arrays);
  Workspace workspace(backend_of(context), context);
  if (run_groups_as_rows(norm, arrays, workspace)) return;
  Staging staging(norm, Operands(arrays), arrays.outputs_are_blank, workspace);
  if (is_channel_norm(norm.op)) {
    run_channel_norm(norm, arrays, staging, workspace);
  } else {
    run_feature_norm(norm, arrays, staging, workspace);
  }
  staging.finish();
}

}  // namespace

void forward(const Norm& norm, const Forward& arrays, const Context& context) {
  run(norm, arrays, context);
}

void backward(const Norm& norm, const Backward& arrays, const Context& context) {
  run(norm, arrays, context);
}

}  // namespace pynorm
