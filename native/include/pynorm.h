// pynorm: normalization kernels. Describe the operator in a Norm, name its arrays in a Forward or
// a Backward, and call forward() or backward(). Both are safe from many threads.
//
// Bad arguments throw std::invalid_argument and a lack of memory throws std::bad_alloc, both before
// anything is written. A failing device throws std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace pynorm {

// int8 and float8_e4m3fn are only for a quantized y, boolean is for `where`, and int32 and int64
// are for `segments`.
enum class DType {
  float32,
  float64,
  float16,
  bfloat16,
  int8,
  float8_e4m3fn,
  boolean,
  int32,
  int64
};

// A view of memory that the caller owns, aligned to its dtype. Strides count elements and may be
// zero or negative. A default-constructed Array stands for an argument that is not given.
struct Array {
  static constexpr int max_dims = 64;

  Array() {}
  // Without strides the array is dense, in C order.
  Array(const void* data, DType dtype, std::initializer_list<int64_t> shape,
        std::initializer_list<int64_t> strides = {});

  explicit operator bool() const { return ndim >= 0; }

  void* data = nullptr;
  DType dtype = DType::float32;
  int ndim = -1;
  int64_t shape[max_dims];
  int64_t strides[max_dims];
};

// A dense array at `data` with the shape, dtype and memory order of `model`: the fastest layout
// for a result.
Array dense_like(const Array& model, void* data);

enum class Operator { layer, rms, l2, group, instance, batch };
enum class EpsMode { add, max };
enum class Activation { none, relu, silu, gelu, gelu_tanh, leaky_relu };
enum class GateActivation { silu, sigmoid };

// Scratch memory for one call. On a GPU it must be ordered on the call's stream: a block is
// released as soon as the work that uses it has been queued.
class Allocator {
 public:
  virtual ~Allocator() = default;
  virtual void* allocate(size_t bytes) = 0;  // aligned to 64 bytes or more; throws on failure
  virtual void release(void* block) noexcept = 0;
};

class Backend;

// Where a call runs. The default is the CPU; see cuda_context().
struct Context {
  const Backend* backend = nullptr;
  int device = 0;
  void* stream = nullptr;
  Allocator* allocator = nullptr;  // null: the back end's own
};

// Calls in this context take arrays in the memory of `device`, are queued on `stream` (a
// cudaStream_t) and never wait for it. Link pynorm::cuda.
Context cuda_context(int device, void* stream = nullptr, Allocator* allocator = nullptr);

struct CommunicatorError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The link between the ranks of a synchronized batch norm, which uses it once per call.
class Exchange {
 public:
  virtual ~Exchange() = default;
  virtual int size() const = 0;
  // Fills `all` with every rank's `count` values, in rank order. Both buffers are in the memory
  // of the context's device. A failure is reported by throwing or, where it shows only later on
  // a stream, by filling any rank's part with NaN, which leaves the running statistics as they
  // were.
  virtual void all_gather(const double* mine, double* all, int64_t count, const Context&) = 0;
};

// An operator and its options. An activation, an eps_mode, an exchange or an 8-bit dtype that the
// operator cannot honour is an error. Options that only describe another operator, or an array
// that is not given, are not read.
struct Norm {
  explicit Norm(Operator op = Operator::layer)
      : op(op),
        eps(op == Operator::rms  ? 1e-6
            : op == Operator::l2 ? 1e-10
                                 : 1e-5) {}

  Operator op;
  double eps;

  std::vector<int64_t> axes{-1};    // layer, rms, l2
  double weight_offset = 0;         // added to a weight
  EpsMode eps_mode = EpsMode::add;  // l2

  int64_t channel_axis = 1;                  // group, instance, batch
  Activation activation = Activation::none;  // all but l2, and not with a gate
  int64_t num_groups = 1;                    // group

  bool training = true;          // batch; false uses the running statistics
  double momentum = 0.1;         // batch
  bool unbiased = true;          // batch
  Exchange* exchange = nullptr;  // batch; makes it a synchronized batch norm

  std::optional<DType> dtype;        // of y, if not x's; layer and rms quantize to an 8-bit one
  std::optional<DType> total_dtype;  // of total, if not x's
  std::optional<int64_t> block;      // the values that share a quantized y's scale, if not a row

  GateActivation gate_activation = GateActivation::silu;  // rms
  bool gate_first = false;                                // rms: the gate multiplies x, and not y

  double negative_slope = 0.01;  // of leaky_relu
};

// Only x and y are required. Outputs may overlap inputs, but not each other. A weight or bias with
// more axes than it needs broadcasts against x, as in NumPy.
struct Forward {
  Array x, weight, bias;
  Array residual, total;            // layer, rms: total = x + residual is what is normalized
  Array running_mean, running_var;  // batch: updated when training, read otherwise
  Array y;
  Array mean, rstd;  // statistics for backward(), best kept as float64; rms and l2 have no mean
  Array variance;    // batch, or with count: the variance behind rstd. For l2 it is the sum of x².
  // Set this if y and total hold nothing that a failed call must leave intact. The call may then
  // use them as scratch memory.
  bool outputs_are_blank = false;

  Array skip;  // group, instance, batch: added before the activation
  Array gate;  // rms, without a bias, a residual or an activation
  // A quantized y is round(clip(y / scale)), over the last axis. It needs one of these two:
  Array scale;        // written: float32, x's shape with a value per block on the last axis
  Array fixed_scale;  // read: one value

  // The arrays below cannot be combined with a residual, a gate or a quantized y.

  // A mask that broadcasts against x. Values where it is false do not count, and y is 0 there. With
  // an exchange, either every rank has one or none does.
  Array where;
  // Group, instance: S + 1 offsets that cut x, which is (total, channels), into S samples. They run
  // from 0 to total, and never decrease. On a GPU, offsets that break this rule make the results
  // NaN.
  Array segments;
  // Statistics to use in place of x's own; for batch, with training = false.
  Array given_mean, given_rstd;
  // Written: how many values each statistic has. With it, y may be left out, and x is read once.
  Array count;
};

// dy, x and the statistics are required. A gradient that is not given is not computed.
struct Backward {
  Array dy, x, mean, rstd, weight, bias;  // an activation needs the bias too
  Array dtotal;                           // layer, rms: added into dx
  bool from_output = false;               // l2: x holds the forward call's y
  Array dx, dweight, dbias;
  bool accumulate_dx = false, accumulate_dweight = false, accumulate_dbias = false;
  bool outputs_are_blank = false;  // as in Forward, for dx

  Array skip, gate;  // the forward call's
  Array dskip, dgate;
  bool accumulate_dskip = false, accumulate_dgate = false;
  // Layer, rms: a second copy of dx in any dtype, for when x and the residual differ in dtype.
  Array dx_copy;

  Array where, segments;  // the forward call's
  bool frozen = false;    // the forward call was given its statistics, so they are constants
};

void forward(const Norm& norm, const Forward& arrays, const Context& context = {});
void backward(const Norm& norm, const Backward& arrays, const Context& context = {});

// The shape of mean and rstd for this input.
std::vector<int64_t> statistics_shape(const Norm& norm, const Array& x, const Array& segments = {});

// The most threads that a CPU call uses. Zero restores the default, which follows OpenMP and the
// container's CPU quota. Results do not depend on it.
void set_num_threads(int count);
int get_num_threads();
bool built_with_openmp();

// The instruction set in use and those that this CPU can run, best last. The environment variable
// PYNORM_ISA chooses which one is in use at startup.
std::string isa();
std::vector<std::string> available_isas();
void set_isa(const std::string& name);

}  // namespace pynorm
