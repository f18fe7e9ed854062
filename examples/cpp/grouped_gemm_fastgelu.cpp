// fastgelu(a w^T) for several experts of different sizes, in one launch.
#include <gemmery.hpp>

#include "device_memory.hpp"
#include "reference.hpp"

struct Expert {
  int64_t m, n, k;
  std::vector<Half> host_a = random_matrix(m, k), host_w = random_matrix(n, k);
  DeviceMemory a{host_a}, w{host_w}, out{m * n * sizeof(Half)};
};

int main() try {
  const std::vector<Expert> experts = {{130, 128, 64}, {0, 128, 64}, {17, 256, 192}, {64, 72, 128}};
  std::vector<gemmery::Problem> groups;
  for (const Expert& expert : experts) {
    groups.emplace_back("f16_rcr_fastgelu_list", expert.m, expert.n, expert.k);
    groups.back().tensor("a", expert.a.data()).tensor("b", expert.w.data()).tensor("out", expert.out.data());
  }

  const gemmery::Plan plan(groups);
  const DeviceMemory workspace(plan.workspace_bytes());
  plan.run(groups, workspace.data(), workspace.bytes());

  std::printf("%s: %s\n", gemmery::current_device().model, plan.choice().instance->name);
  const auto fastgelu = [](double x) { return x / (1 + std::exp(-1.702 * x)); };
  for (const Expert& one : experts)
    if (!is_right(one.host_a, one.host_w, one.out.read<Half>(), one.m, one.n, one.k, fastgelu)) return 1;
  std::puts("the result is right");
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
