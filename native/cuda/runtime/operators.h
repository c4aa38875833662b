// The entry points of the kernels. Each only queues work.
#pragma once

#include "queue.h"

namespace pynorm::cuda {

void run(const FeatureForward&, const Queue&, Workspace&);
void run_fused(const FeatureForward&, const Queue&, Workspace&);
void run_rows(const FeatureBackward&, const Queue&, Workspace&);
void run_fused_rows(const FeatureBackward&, const Queue&, Workspace&);
void run_columns(const FeatureBackward&, const Queue&, Workspace&);
void run(const ChannelForward&, const Queue&, Workspace&);
void run(const ChannelBackward&, const Queue&, Workspace&);
void run(const GeneralForward&, const Queue&, Workspace&);
void run(const GeneralBackward&, const Queue&, Workspace&);

void copy(const Array& from, const Array& to, const Queue&);
void copy(Vector from, Vector to, int64_t count, const Queue&);
void fill(Vector to, int64_t count, double value, const Queue&);
void sum(const MiddleSum&, const Queue&);

}  // namespace pynorm::cuda
