// All of gemmery.hpp, as a user's program may spell it. It is compiled and never run. Lines are only ever added.
#include <type_traits>

#include "gemmery.hpp"

static_assert(std::is_same_v<gemmery::Operation, gemmery_operation>);
static_assert(std::is_same_v<gemmery::TensorInfo, gemmery_tensor_info>);
static_assert(std::is_same_v<gemmery::Instance, gemmery_instance>);
static_assert(std::is_same_v<gemmery::Device, gemmery_device>);
static_assert(std::is_same_v<gemmery::Choice, gemmery_choice>);

// With no conversion, which could hide a narrower result.
#define GIVES(type, ...) static_assert(std::is_same_v<decltype(__VA_ARGS__), type>)

void errors() {
  const gemmery::Error error(GEMMERY_UNSUPPORTED, "why");
  static_assert(std::is_convertible_v<gemmery::Error*, std::runtime_error*>);
  GIVES(gemmery_status, error.status());
}

void listing(const std::string& name, const gemmery::Operation* operation) {
  GIVES(const gemmery::Operation*, gemmery::find_operation(name));
  GIVES(std::vector<const gemmery::Operation*>, gemmery::operations());
  GIVES(std::vector<const gemmery::TensorInfo*>, gemmery::tensors(operation));
  GIVES(std::vector<const gemmery::Instance*>, gemmery::instances(operation));
  GIVES(gemmery::Device, gemmery::current_device());
}

void describing(const std::string& name, int64_t size, const void* data) {
  gemmery::Problem one{name, size, size, size}, batched{name, size, size, size, size};
  GIVES(gemmery::Strides&, gemmery::Strides().m(size).n(size).k(size).batch(size));
  GIVES(gemmery::Problem&, one.tensor(name, data));
  GIVES(gemmery::Problem&, one.tensor(name, data, gemmery::Strides()));
  GIVES(gemmery::Problem&, one.scalar(name, 0.5));
  const gemmery::Problems problems = batched;
  GIVES(const gemmery_problem*, problems.data());
  GIVES(size_t, problems.size());
}

template <class OneOrGroups>
void running(const OneOrGroups& problems, void* workspace, size_t bytes, void* stream) {
  const gemmery::Options options{"instance", "schedule", 2};
  GIVES(std::string, options.instance);
  GIVES(std::string, options.schedule);
  GIVES(int64_t, options.splits);
  GIVES(std::optional<std::string>, gemmery::why_not(options.instance, problems));
  GIVES(gemmery::Choice, gemmery::select(problems));
  GIVES(gemmery::Choice, gemmery::select(problems, options));
  GIVES(gemmery::Choice, gemmery::select(problems, {}, gemmery::current_device()));

  const gemmery::Plan plan(problems), pinned(problems, options), copy = pinned;
  GIVES(gemmery::Choice, plan.choice());
  GIVES(size_t, plan.workspace_bytes());
  plan.run(problems, workspace, bytes);
  copy.run(problems, workspace, bytes, stream);
}

template void running(const gemmery::Problem&, void*, size_t, void*);
template void running(const std::vector<gemmery::Problem>&, void*, size_t, void*);
