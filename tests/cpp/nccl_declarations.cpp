// Compiles only if our declarations of NCCL agree with its own header.
#include <nccl.h>

#include <type_traits>

#include "nccl_library.h"

using namespace pynorm::cuda::nccl;

// NCCL's name for each of our types.
template <class T>
struct Theirs {
  using type = T;
};
template <class T>
struct Theirs<T*> {
  using type = typename Theirs<T>::type*;
};
template <class Returned, class... Parameters>
struct Theirs<Returned(Parameters...)> {
  using type = typename Theirs<Returned>::type(typename Theirs<Parameters>::type...);
};
#define STANDS_FOR(ours, theirs) \
  template <>                    \
  struct Theirs<ours> {          \
    using type = theirs;         \
  }
STANDS_FOR(Result, ncclResult_t);
STANDS_FOR(Type, ncclDataType_t);
STANDS_FOR(Reduction, ncclRedOp_t);
STANDS_FOR(UniqueId, ncclUniqueId);
STANDS_FOR(Config, ncclConfig_t);

#define SAME_FUNCTION(ours, theirs) \
  static_assert(std::is_same_v<Theirs<decltype(Library::ours)>::type, decltype(&theirs)>)
SAME_FUNCTION(get_version, ncclGetVersion);
SAME_FUNCTION(get_unique_id, ncclGetUniqueId);
SAME_FUNCTION(init_rank, ncclCommInitRankConfig);
SAME_FUNCTION(all_gather, ncclAllGather);
SAME_FUNCTION(all_reduce, ncclAllReduce);
SAME_FUNCTION(get_async_error, ncclCommGetAsyncError);
SAME_FUNCTION(finalize, ncclCommFinalize);
SAME_FUNCTION(destroy, ncclCommDestroy);
SAME_FUNCTION(abort, ncclCommAbort);
SAME_FUNCTION(get_error_string, ncclGetErrorString);
SAME_FUNCTION(get_last_error, ncclGetLastError);

#define SAME_VALUE(ours, theirs) \
  static_assert(int(ours) == int(theirs) && sizeof(ours) == sizeof(theirs))
SAME_VALUE(Result::success, ncclSuccess);
SAME_VALUE(Result::in_progress, ncclInProgress);
SAME_VALUE(Type::uint8, ncclUint8);
SAME_VALUE(Type::float64, ncclFloat64);
SAME_VALUE(Reduction::sum, ncclSum);
static_assert(sizeof(UniqueId) == sizeof(ncclUniqueId));

constexpr Config ours;
constexpr ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;

#define SAME_PLACE(field, theirs)                                            \
  static_assert(offsetof(Config, field) == offsetof(ncclConfig_t, theirs) && \
                std::is_same_v<decltype(ours.field), decltype(defaults.theirs)>)
#define SAME_DEFAULT(field, theirs) \
  SAME_PLACE(field, theirs);        \
  static_assert(ours.field == defaults.theirs)
SAME_PLACE(size, size);
SAME_PLACE(version, version);
SAME_PLACE(blocking, blocking);
SAME_DEFAULT(magic, magic);
SAME_DEFAULT(cluster_size, cgaClusterSize);
SAME_DEFAULT(least_blocks, minCTAs);
SAME_DEFAULT(most_blocks, maxCTAs);
SAME_DEFAULT(network, netName);
static_assert(ours.version == NCCL_VERSION(2, 17, 0));
static_assert(ours.size == offsetof(ncclConfig_t, splitShare));  // the first field after 2.17
