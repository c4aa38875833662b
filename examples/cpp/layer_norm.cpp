// Layer norm of two rows, forward and backward.
#include <pynorm.h>

#include <cmath>
#include <cstdio>

int main() {
  using pynorm::DType;
  const float x[2][2] = {{1, 3}, {9, 5}}, weight[2] = {2, 3}, dy[2][2] = {{1, 2}, {4, 8}};
  float y[2][2], dx[2][2], dweight[2];
  double mean[2], rstd[2];

  const pynorm::Norm norm(pynorm::Operator::layer);

  pynorm::Forward forward;
  forward.x = {x, DType::float32, {2, 2}};
  forward.weight = {weight, DType::float32, {2}};
  forward.y = {y, DType::float32, {2, 2}};
  forward.mean = {mean, DType::float64, {2}};
  forward.rstd = {rstd, DType::float64, {2}};
  pynorm::forward(norm, forward);

  pynorm::Backward backward;
  backward.dy = {dy, DType::float32, {2, 2}};
  backward.x = forward.x;
  backward.weight = forward.weight;
  backward.mean = forward.mean;
  backward.rstd = forward.rstd;
  backward.dx = pynorm::dense_like(forward.x, dx);
  backward.dweight = pynorm::dense_like(forward.weight, dweight);
  pynorm::backward(norm, backward);

  std::printf("y = [[%.3f, %.3f], [%.3f, %.3f]], dweight = [%.3f, %.3f], on %s\n", y[0][0], y[0][1],
              y[1][0], y[1][1], dweight[0], dweight[1], pynorm::isa().c_str());
  return std::abs(y[1][1] + 3) < 1e-4 && std::abs(dweight[1] + 6) < 1e-4 ? 0 : 1;
}
