#include "operands.h"

#include <iterator>

namespace pynorm {
namespace {

constexpr auto full = ShapeRule::full, parameter = ShapeRule::parameter,
               statistic = ShapeRule::statistic, scales = ShapeRule::scales,
               one_scale = ShapeRule::one_scale, mask = ShapeRule::mask,
               offsets = ShapeRule::offsets;
constexpr auto input = Role::input, result = Role::result, running = Role::running;
constexpr bool required = true, optional = false;

constexpr OperatorSet every = ~0u, centred = kCentredNorms, batch = set_of(Operator::batch);
constexpr Stages none = Stages::none, weight = Stages::weight, bias = Stages::bias,
                 add = Stages::add, skip = Stages::skip, gate = kGates, quantize = Stages::quantize,
                 copy_dx = Stages::copy_dx, where = Stages::where, segments = Stages::segments,
                 given = Stages::given_statistics, moments = Stages::moments;

// clang-format off
#define AT(member) offsetof(Forward, member)
#define ARRAY(member) #member, AT(member), #member
#define LABELLED(member, label) #member, AT(member), label
#define OUT(member) LABELLED(member, "out (" #member ")")
#define GIVEN(member) LABELLED(given_##member, "stats." #member)
constexpr OperandRow kForward[] = {
  //                               shape      role     stages    operators          model  source
  {ARRAY(x),                       full,      input,   none,     every,   required},
  {ARRAY(weight),                  parameter, input,   weight,   every,   optional},
  {ARRAY(bias),                    parameter, input,   bias,     every,   optional},
  {ARRAY(residual),                full,      input,   add,      every,   optional},
  {ARRAY(running_mean),            statistic, running, none,     batch,   optional},
  {ARRAY(running_var),             statistic, running, none,     batch,   optional},
  {ARRAY(skip),                    full,      input,   skip,     every,   optional},
  {ARRAY(gate),                    full,      input,   gate,     every,   optional},
  {LABELLED(fixed_scale, "scale"), one_scale, input,   quantize, every,   optional},
  {OUT(y),                         full,      result,  none,     every,   optional, AT(x), AT(x),
                                   kNoMember, &Norm::dtype},
  {OUT(total),                     full,      result,  none,     every,   required, AT(x), AT(residual),
                                   kNoMember, &Norm::total_dtype},
  {OUT(scale),                     scales,    result,  quantize, every,   optional},
  {LABELLED(mean, "stats.mean"),   statistic, result,  none,     centred, optional},
  {LABELLED(rstd, "stats.rstd"),   statistic, result,  none,     every,   optional},
  {ARRAY(variance),                statistic, result,  none,     every,   optional},
  {ARRAY(where),                   mask,      input,   where,    every,   optional},
  {ARRAY(segments),                offsets,   input,   segments, every,   optional},
  {GIVEN(rstd),                    statistic, input,   given,    every,   optional},
  {GIVEN(mean),                    statistic, input,   given,    centred, required, kNoMember,
                                   AT(given_rstd)},
  {ARRAY(count),                   statistic, result,  moments,  every,   optional},
};
#undef AT

#define AT(member) offsetof(Backward, member)
#define GRADIENT_OF(member) AT(member), AT(member), AT(accumulate_d##member)
constexpr OperandRow kBackward[] = {
  {ARRAY(x),                     full,      input,  none,    every,   required},
  {ARRAY(weight),                parameter, input,  weight,  every,   optional},
  {ARRAY(bias),                  parameter, input,  bias,    every,   optional},
  {ARRAY(dtotal),                full,      input,  add,     every,   optional},
  {ARRAY(skip),                  full,      input,  skip,    every,   optional},
  {ARRAY(gate),                  full,      input,  gate,    every,   optional},
  {ARRAY(dy),                    full,      input,  none,    every,   required},
  {LABELLED(mean, "stats.mean"), statistic, input,  none,    centred, required},
  {LABELLED(rstd, "stats.rstd"), statistic, input,  none,    every,   required},
  {OUT(dx),                      full,      result, none,    every,   optional, GRADIENT_OF(x)},
  {OUT(dweight),                 parameter, result, none,    every,   optional, GRADIENT_OF(weight)},
  {OUT(dbias),                   parameter, result, none,    every,   optional, GRADIENT_OF(bias)},
  {OUT(dskip),                   full,      result, none,    every,   optional, GRADIENT_OF(skip)},
  {OUT(dgate),                   full,      result, none,    every,   optional, GRADIENT_OF(gate)},
  {ARRAY(dx_copy),               full,      result, copy_dx, every,   optional, kNoMember, AT(dx)},
  {ARRAY(where),                 mask,      input,  where,   every,   optional},
  {ARRAY(segments),              offsets,   input,  segments, every,  optional},
};
#undef GRADIENT_OF
#undef GIVEN
#undef OUT
#undef LABELLED
#undef ARRAY
#undef AT
// clang-format on

static_assert(std::size(kForward) <= Operands::kMostRows &&
              std::size(kBackward) <= Operands::kMostRows);

}  // namespace

Operands::Operands(const Forward& arrays)
    : rows_(kForward),
      size_(std::size(kForward)),
      members_(reinterpret_cast<const char*>(&arrays)),
      segments_(&arrays.segments) {}

Operands::Operands(const Backward& arrays)
    : rows_(kBackward),
      size_(std::size(kBackward)),
      members_(reinterpret_cast<const char*>(&arrays)),
      segments_(&arrays.segments) {}

}  // namespace pynorm
