// Device memory on either vendor, from the driver that gemmery has loaded.
// A program for one vendor would simply call hipMalloc and hipMemcpy, or cudaMalloc and cudaMemcpy.
#pragma once

#include <dlfcn.h>

#include <gemmery.hpp>

class DeviceMemory {
 public:
  explicit DeviceMemory(size_t bytes) : bytes_(bytes) {
    void* address = nullptr;
    if (!bytes) return;
    call("hipMalloc", "cuMemAlloc_v2", &address, bytes);
    memory_.reset(address, find<void*>("hipFree", "cuMemFree_v2"));
  }

  template <class T>
  explicit DeviceMemory(const std::vector<T>& host) : DeviceMemory(host.size() * sizeof(T)) {
    if (bytes_) call("hipMemcpyHtoD", "cuMemcpyHtoD_v2", data(), static_cast<const void*>(host.data()), bytes_);
  }

  void* data() const { return memory_.get(); }
  size_t bytes() const { return bytes_; }

  // Waits for the default stream.
  template <class T>
  std::vector<T> read() const {
    std::vector<T> host(bytes_ / sizeof(T));
    if (bytes_) call("hipMemcpyDtoH", "cuMemcpyDtoH_v2", static_cast<void*>(host.data()), data(), bytes_);
    return host;
  }

  // The function of the first name on AMD, and of the second on NVIDIA.
  template <class... Argument>
  static auto find(const char* hip, const char* cuda) -> int (*)(Argument...) {
    static const bool amd = gemmery::current_device().target[0] == 'g';
    for (const char* name : {"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"}) {
      if (void* library = dlopen(amd ? name : "libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD))
        return reinterpret_cast<int (*)(Argument...)>(dlsym(library, amd ? hip : cuda));
    }
    throw std::runtime_error("the driver is not loaded under its usual name");
  }

  template <class... Argument>
  static void call(const char* hip, const char* cuda, Argument... arguments) {
    if (const int status = find<Argument...>(hip, cuda)(arguments...))
      throw std::runtime_error(std::string(hip) + " or " + cuda + " failed with " + std::to_string(status));
  }

 private:
  size_t bytes_;
  std::shared_ptr<void> memory_;
};
