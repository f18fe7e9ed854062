#include "aliasing.h"

#include <algorithm>

namespace gemmery::internal {
namespace {

struct Stretch {
  Int low, high;
  bool written;
  const Tensor* tensor;  // or null for the workspace
  size_t group;
};

Int contiguous_elements(const View& view) {
  Int run = 1;
  for (int round = 0; round < 3; ++round)
    for (int axis = 0; axis < 3; ++axis)
      if (view.strides[axis] == run) run *= view.extents[axis];
  return run;
}

bool same_elements(const Tensor& one, const View& first, const Tensor& other, const View& second) {
  if (first.address != second.address || one.element_bytes != other.element_bytes) return false;
  const bool transposed = !same(one.axes, other.axes);
  for (int axis = 0; axis < 3; ++axis)
    if (first.extents[axis] > 1 && first.strides[axis] != second.strides[axis && transposed ? 3 - axis : axis])
      return false;
  return true;
}

bool is_updated_in_place(const Operation& operation, const Group& group, size_t index) {
  const Tensor& operand = operation.tensors[index];
  if (operand.role != Role::operand || operand.rank != 2) return false;
  for (size_t at = 0; at < operation.tensors.size; ++at) {
    const Tensor& out = operation.tensors[at];
    if (out.is_output && out.rank == 2 && same_elements(out, group.views[at], operand, group.views[index])) return true;
  }
  return false;
}

std::string label(const Operation& operation, const Stretch& stretch) {
  if (!stretch.tensor) return "the workspace";
  if (operation.grouping != Grouping::list) return stretch.tensor->name;
  return joined({stretch.tensor->name, " of group ", stretch.group});
}

}  // namespace

void check_overlaps(const Operation& operation, const std::vector<Group>& groups, Int workspace, Int workspace_bytes) {
  std::vector<Stretch> stretches;
  stretches.reserve(groups.size() * operation.tensors.size + 1);
  if (workspace_bytes) stretches.push_back({workspace, add(workspace, workspace_bytes), true, nullptr, 0});
  for (size_t at = 0; at < groups.size(); ++at) {
    for (size_t index = 0; index < operation.tensors.size && !groups[at].empty; ++index) {
      const Tensor& tensor = operation.tensors[index];
      const View& view = groups[at].views[index];
      if (view.by_value || view.empty() || is_updated_in_place(operation, groups[at], index)) continue;
      const Int high = view.address + contiguous_elements(view) * tensor.element_bytes;
      stretches.push_back({view.address, high, tensor.is_output != 0, &tensor, at});
    }
  }
  std::sort(stretches.begin(), stretches.end(), [](const auto& one, const auto& other) { return one.low < other.low; });

  const Stretch *farthest = nullptr, *last_written = nullptr;
  for (const Stretch& stretch : stretches) {
    if (const Stretch* rival = stretch.written ? farthest : last_written; rival && stretch.low < rival->high) {
      const Stretch &writer = stretch.written ? stretch : *rival, &other = stretch.written ? *rival : stretch;
      invalid({label(operation, writer), " overlaps ", label(operation, other), "; give it memory of its own"});
    }
    if (!farthest || stretch.high > farthest->high) farthest = &stretch;
    if (stretch.written) last_written = &stretch;
  }
}

}  // namespace gemmery::internal
