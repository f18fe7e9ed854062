// out = a w^T in f16, as in a PyTorch Linear.    Usage: gemm [M N K [SPLITS]]
#include <gemmery.hpp>

#include "device_memory.hpp"
#include "reference.hpp"

int main(int argc, char** argv) try {
  if (argc != 1 && argc != 4 && argc != 5) throw std::invalid_argument("usage: gemm [M N K [SPLITS]]");
  const auto given = [&](int index, int64_t usual) -> int64_t {
    return index < argc ? std::stoll(argv[index]) : usual;
  };
  const int64_t m = given(1, 200), n = given(2, 256), k = given(3, 320);
  gemmery::Options options;
  options.splits = given(4, 0);

  // A plan needs no arrays, as long as those that come later are aligned to 16 bytes.
  gemmery::Problem problem("f16_rcr_plain", m, n, k);
  const gemmery::Plan plan(problem, options);

  const std::vector<Half> host_a = random_matrix(m, k), host_w = random_matrix(n, k);
  const DeviceMemory a(host_a), w(host_w), out(m * n * sizeof(Half)), workspace(plan.workspace_bytes());
  problem.tensor("a", a.data()).tensor("b", w.data()).tensor("out", out.data());
  plan.run(problem, workspace.data(), workspace.bytes());

  const gemmery::Choice choice = plan.choice();
  std::printf("%s: %s, %ld split(s)\n", gemmery::current_device().model,
              choice.instance ? choice.instance->name : "nothing to do", long(choice.splits));
  if (!is_right(host_a, host_w, out.read<Half>(), m, n, k, [](double sum) { return sum; })) return 1;
  std::puts("the result is right");
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
