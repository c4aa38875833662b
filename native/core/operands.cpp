#include "operands.h"

#include <iterator>

namespace pynorm {
namespace {

constexpr auto full = ShapeRule::full, parameter = ShapeRule::parameter,
               statistic = ShapeRule::statistic, scales = ShapeRule::scales,
               one_scale = ShapeRule::one_scale;
constexpr auto input = Role::input, result = Role::result, running = Role::running;
constexpr bool required = true, optional = false;

constexpr OperatorSet every = ~0u, centred = kCentredNorms, channel = kChannelNorms,
                      rms = set_of(Operator::rms), batch = set_of(Operator::batch),
                      weighted = ~set_of(Operator::l2),
                      adding = set_of(Operator::layer, Operator::rms);

// clang-format off
#define AT(member) offsetof(Forward, member)
constexpr OperandRow kForward[] = {
  // name          array             shape      role     operators           model  source
  {"x",            AT(x),            full,      input,   every,    required},
  {"weight",       AT(weight),       parameter, input,   weighted, optional},
  {"bias",         AT(bias),         parameter, input,   weighted, optional},
  {"residual",     AT(residual),     full,      input,   adding,   optional},
  {"running_mean", AT(running_mean), statistic, running, batch,    optional},
  {"running_var",  AT(running_var),  statistic, running, batch,    optional},
  {"skip",         AT(skip),         full,      input,   channel,  optional},
  {"gate",         AT(gate),         full,      input,   rms,      optional},
  {"scale",        AT(fixed_scale),  one_scale, input,   adding,   optional},
  {"out (y)",      AT(y),            full,      result,  every,    required, AT(x), AT(x),
                   kNoMember, &Norm::dtype},
  {"out (total)",  AT(total),        full,      result,  every,    required, AT(x), AT(residual),
                   kNoMember, &Norm::total_dtype},
  {"out (scale)",  AT(scale),        scales,    result,  adding,   optional},
  {"stats.mean",   AT(mean),         statistic, result,  centred,  optional},
  {"stats.rstd",   AT(rstd),         statistic, result,  every,    optional},
  {"variance",     AT(variance),     statistic, result,  batch,    optional},
};
#undef AT

#define AT(member) offsetof(Backward, member)
#define GRADIENT_OF(member) AT(member), AT(member), AT(accumulate_d##member)
constexpr OperandRow kBackward[] = {
  {"x",             AT(x),       full,      input,  every,    required},
  {"weight",        AT(weight),  parameter, input,  weighted, optional},
  {"bias",          AT(bias),    parameter, input,  weighted, optional},
  {"dtotal",        AT(dtotal),  full,      input,  adding,   optional},
  {"skip",          AT(skip),    full,      input,  channel,  optional},
  {"gate",          AT(gate),    full,      input,  rms,      optional},
  {"dy",            AT(dy),      full,      input,  every,    required},
  {"stats.mean",    AT(mean),    statistic, input,  centred,  required},
  {"stats.rstd",    AT(rstd),    statistic, input,  every,    required},
  {"out (dx)",      AT(dx),      full,      result, every,    optional, GRADIENT_OF(x)},
  {"out (dweight)", AT(dweight), parameter, result, every,    optional, GRADIENT_OF(weight)},
  {"out (dbias)",   AT(dbias),   parameter, result, every,    optional, GRADIENT_OF(bias)},
  {"out (dskip)",   AT(dskip),   full,      result, every,    optional, GRADIENT_OF(skip)},
  {"out (dgate)",   AT(dgate),   full,      result, every,    optional, GRADIENT_OF(gate)},
  {"dx_copy",       AT(dx_copy), full,      result, adding,   optional, kNoMember, AT(dx)},
};
#undef GRADIENT_OF
#undef AT
// clang-format on

static_assert(std::size(kForward) <= Operands::kMostRows &&
              std::size(kBackward) <= Operands::kMostRows);

}  // namespace

Operands::Operands(const Forward& arrays)
    : rows_(kForward),
      size_(std::size(kForward)),
      members_(reinterpret_cast<const char*>(&arrays)) {}

Operands::Operands(const Backward& arrays)
    : rows_(kBackward),
      size_(std::size(kBackward)),
      members_(reinterpret_cast<const char*>(&arrays)) {}

}  // namespace pynorm
