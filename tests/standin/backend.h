// What torch asks of any device: memory, streams, events and random numbers. All of it is the CPU's underneath.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <bit>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>

namespace standin {
using namespace c10;

inline Device device(kCUDA, 0);
inline void (*host_waits)(const char* cause) = [](const char*) {};
inline std::atomic<int64_t> allocated, peak, capacity, pinned_bytes;

// Memory that says it is on the device. `owner` keeps it alive, and `counted` bytes of it are the device's.
inline DataPtr on_device(Storage owner, int64_t counted) {
  using Block = std::pair<Storage, int64_t>;
  peak = std::max<int64_t>(peak, allocated += counted);
  void* data = owner.mutable_data();
  auto release = [](void* block) {
    allocated -= static_cast<Block*>(block)->second;
    delete static_cast<Block*>(block);
  };
  return {data, new Block(std::move(owner), counted), release, device};
}

inline void check_room(size_t bytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, allocated + bytes <= size_t(capacity), DeviceTypeName(device.type()),
                   " out of memory. Tried to allocate ", bytes, " bytes.");
}

struct DeviceMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    check_room(bytes);
    return on_device(Storage(Storage::use_byte_size_t(), bytes, GetDefaultCPUAllocator()), bytes);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

struct PinnedMemory : Allocator {
  static inline std::mutex lock;
  static inline auto& ranges = *new std::map<const char*, size_t>;

  static bool pin(const void* start, size_t bytes) {
    std::lock_guard guard(lock);
    auto next = ranges.lower_bound(static_cast<const char*>(start) + bytes);
    if (!bytes || (next != ranges.begin() && std::prev(next)->first + std::prev(next)->second > start)) return false;
    pinned_bytes += ranges[static_cast<const char*>(start)] = bytes;
    return true;
  }
  static bool unpin(const void* start) {
    std::lock_guard guard(lock);
    auto range = ranges.extract(static_cast<const char*>(start));
    if (range) pinned_bytes -= range.mapped();
    return bool(range);
  }
  static bool holds(const void* data) {
    std::lock_guard guard(lock);
    auto next = ranges.upper_bound(static_cast<const char*>(data));
    return next != ranges.begin() && data < std::prev(next)->first + std::prev(next)->second;
  }
  DataPtr allocate(size_t bytes) override {
    size_t rounded = std::bit_ceil(bytes);  // As torch's own does.
    void* data = std::aligned_alloc(64, std::max<size_t>(rounded, 64));
    pin(data, rounded);
    return {data, data, [](void* start) { unpin(start), std::free(start); }, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

inline auto* device_memory = new DeviceMemory;
inline auto* pinned_memory = new PinnedMemory;

// Work is done as soon as it is queued, so streams are only names and an event is a time.
struct Guard : impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;
  static inline thread_local StreamId current = 0;
  static inline std::atomic<StreamId> last = 0;

  static Stream named(StreamId id) { return Stream(Stream::UNSAFE, device, id); }
  DeviceType type() const override { return device.type(); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return device; }
  void setDevice(Device other) const override { TORCH_CHECK(other.index() <= 0, "invalid device ordinal"); }
  void uncheckedSetDevice(Device) const noexcept override {}
  Device exchangeDevice(Device other) const override { return setDevice(other), device; }
  Stream getStream(Device) const override { return named(current); }
  Stream getDefaultStream(Device) const override { return named(0); }
  Stream getNewStream(Device, int) const override { return named(++last); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return named(++last); }
  Stream exchangeStream(Stream other) const override { return named(std::exchange(current, other.id())); }
  void record(void** event, const Stream&, DeviceIndex, EventFlag) const override {
    destroyEvent(std::exchange(*event, new Clock::time_point(Clock::now())), 0);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock::time_point*>(event); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto span = *static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start);
    return std::chrono::duration<double, std::milli>(span).count();
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { host_waits("Event.synchronize"); }
  void synchronizeStream(const Stream&) const override { host_waits("Stream.synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { host_waits("synchronize"); }
};

// It draws what a CPU's generator draws from the same seed, so that a run can be compared with the CPU's.
struct DeviceGenerator : at::CPUGeneratorImpl {
  DeviceGenerator() { device_ = standin::device; }
};

inline at::Generator* default_generator;

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  Device getDeviceFromPtr(void*) const override { return device; }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::make_generator<DeviceGenerator>(); }
};

struct CudaHooks : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return 1; }
  Allocator* getCUDADeviceAllocator() const override { return device_memory; }
};

struct MpsHooks : Hooks<at::MPSHooksInterface> {
  bool hasMPS() const override { return true; }
  bool isOnMacOSorNewer(unsigned, unsigned) const override { return true; }
  Allocator* getMPSDeviceAllocator() const override { return device_memory; }
};
}  // namespace standin
